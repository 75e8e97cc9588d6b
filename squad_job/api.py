"""The Python interface: `Trainer`, `load_model` and `run_squad_and_get_results`."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import tensorflow as tf

from squad_job.config import Config
from squad_job.config.roles import require_one_model
from squad_job.data.selection import select_examples, select_to_answer
from squad_job.distributed import joining
from squad_job.errors import InputError, RunConflict
from squad_job.evaluation.results import log_scores
from squad_job.inference.answering import AnsweringModel
from squad_job.inference.run_windows import lead
from squad_job.model.memory import require_room
from squad_job.model.stock.models import as_model
from squad_job.plan import RunRequest
from squad_job.runs.identity import ResumeRules
from squad_job.runs.lineage import with_limits_of_given_model
from squad_job.runs.overrides import UserOverrides
from squad_job.runtime import devices, watchdog
from squad_job.runtime.files import fingerprint
from squad_job.search.study import OwnModel, SearchPlan, run_search
from squad_job.tracking.base import Callback
from squad_job.train import load_on_all_ranks, open_on_all_ranks, train
from squad_job.training.optimizer import rate_of
from squad_job.working_model import WorkingModel

log = logging.getLogger(__name__)

T = TypeVar("T")
_DUMMY_EVAL_QUESTIONS = 256


class Trainer:
    """Under a launcher, every rank makes the same Trainer and calls the same methods, and gets the same results.

    - `model`, `tokenizer`: as `load_model` returns them. The model is trained in place.
    - `train_examples`, `eval_examples`: anything that `read_examples` takes, in place of the config's files.
      `eval_examples` may be a dict of named sets.
    - `optimizer`: a Keras optimizer, which is copied. Its learning rate takes the place of the config's.
    - `schedule(update)`: the learning rate of each update, counted from 0.
    - `compute_loss(start_logits, end_logits, start_positions, end_positions)`: one loss for each window.
    - `compute_metrics(examples, answers)`: a dict of more scores.
    """

    def __init__(
        self,
        config: Config | None = None,
        *,
        model: Any = None,
        tokenizer: Any = None,
        train_examples: Any = None,
        eval_examples: Any = None,
        optimizer: Any = None,
        schedule: Callable[[int], Any] | None = None,
        compute_loss: Callable[..., Any] | None = None,
        compute_metrics: Callable[..., dict[str, float]] | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        config = Config() if config is None else config
        if not isinstance(config, Config):
            raise InputError(
                f"A Trainer's first argument is a Config, not a {type(config).__name__}. Pass model=MODEL."
            )
        self._world = joining.start()
        with self._world.cluster.sharing_errors():
            require_one_model(config)
        if config.full_determinism:
            devices.make_deterministic(config.seed)
        if model is not None and config.model_name_or_path == Config.model_name_or_path:
            config = replace(config, model_name_or_path=_name_of(model))
        if optimizer is not None:
            if config.layerwise_lr_decay != 1:
                raise InputError("A Keras optimizer has one rate for all weights. Drop it, or layerwise_lr_decay.")
            rate = rate_of(optimizer)
            config = config if callable(rate) else replace(config, learning_rate=rate)
            schedule = schedule or (rate if callable(rate) else None)
        self.config = with_limits_of_given_model(config, model)
        examples = _as_reusable(train_examples), _as_reusable(eval_examples)
        self._overrides = UserOverrides(*examples, optimizer, schedule, compute_loss, compute_metrics, tuple(callbacks))
        # A Keras optimizer tells variables apart by the names that they have in transformers' class.
        self._working = WorkingModel(self.config, model, tokenizer, stock=optimizer is not None)

    @property
    def model(self) -> Any:
        """The transformers TensorFlow model, as trained so far."""
        with tf.init_scope():  # A caller's loss may ask while it is being traced.
            return self._loaded().for_caller()

    @property
    def tokenizer(self) -> Any:
        open_on_all_ranks(self._world.cluster, self._working)
        return self._working.source.tokenizer

    def train(self) -> dict[str, float]:
        """Starts, resumes or recalls the run, and returns the content of `eval_results.json`."""
        return self._train(ResumeRules())

    def evaluate(self, examples: Any = None) -> dict[str, float]:
        """Scores the model as it is now, by default on the validation data. It writes no results."""
        given = self._overrides.train_examples, self._overrides.eval_examples if examples is None else examples

        def score(model: AnsweringModel) -> dict[str, float]:
            select = partial(select_examples, self.config, *given, training=False, trained_on=model.trained_on)
            answered = model.answer(lambda labels: select(labels=labels))
            log_scores(answered.results)
            return answered.scores

        return self._with_answering_model(score)

    def predict(self, examples: Any) -> list[dict[str, Any]]:
        """Returns for each question `id`, `answer`, `score`, `confidence`, and `start` and `end` in characters.

        With `top_k` or `multi_span`, it also has a list of `answers`.
        """

        def answer(model: AnsweringModel) -> list[dict[str, Any]]:
            answered = model.answer(lambda _: select_to_answer(model.asked, examples), cached=False)
            return answered.results[""].summaries(self.config.top_k)

        return self._with_answering_model(answer)

    def save_model(self, path: str | PathLike[str]) -> None:
        """Writes the model as it is now, as a folder that PyTorch's transformers and `--model` load."""
        self._world.cluster.on_rank_zero(partial(self._loaded().save, Path(path)))

    def hyperparameter_search(
        self,
        space: dict[str, Any] | None = None,
        *,
        n_trials: int = 10,
        metric: str | None = None,
        direction: str | None = None,
        backend: str = "optuna",
        trial_scheduler: str = "asha",
        ranks_per_trial: int | None = None,
    ) -> dict[str, Any]:
        """Runs a search, and returns `best_config`, `best_value`, `best_trial`, `trials` and `output_dir`."""
        plan = SearchPlan(space, n_trials, metric, direction, backend, trial_scheduler, ranks_per_trial)

        def save_model(folder: Path) -> None:
            self._loaded().save_starting_model(folder)

        own = OwnModel(self._loaded().source.config, save_model) if self._working.may_differ_from_files else None
        return run_search(self.config, plan, self._overrides, own)

    def _train(self, rules: ResumeRules, reporter: Callback | None = None) -> dict[str, float]:
        return train(RunRequest(self.config, self._overrides, rules, reporter), self._working)

    def _loaded(self) -> WorkingModel:
        load_on_all_ranks(self._world.cluster, self._working)
        return self._working

    def _with_answering_model(self, work: Callable[[AnsweringModel], T]) -> T:
        """Runs `work` on rank 0, while all ranks share its forward passes, and gives each the result."""
        with watchdog.watching(self.config.stall_timeout):
            working, compute_metrics = self._loaded(), self._overrides.compute_metrics
            loaded = working.loaded_for_answering()
            return lead(self._world.cluster, lambda workers: work(working.answering(workers, compute_metrics)), loaded)


def load_model(model_name_or_path: str | PathLike[str]) -> tuple[Any, Any]:
    """Returns a transformers TensorFlow question-answering model and its fast tokenizer.

    For a type that transformers has no TensorFlow class for, the model is only a handle to pass to this package.
    The name is a Hugging Face Hub name, a folder or a checkpoint. Call this on every rank and before any other
    TensorFlow work: it starts Horovod and pins the rank's GPU.
    """
    config = Config(model_name_or_path=model_name_or_path)  # type: ignore[arg-type]
    cluster, working = joining.start().cluster, WorkingModel(config, stock=True)
    open_on_all_ranks(cluster, working)
    with cluster.sharing_errors():
        require_room(working.source.config, replace(config, precision="bf16"), training=False)  # at its smallest
    return load_on_all_ranks(cluster, working).for_caller, working.source.tokenizer


def run_squad_and_get_results(
    model: Any,
    tokenizer: Any,
    run_name: str,
    fsx_prefix: str,
    per_gpu_batch_size: int,
    checkpoint_frequency: int | None,
    validate_frequency: int | None,
    evaluate_frequency: int | None,
    learning_rate: float,
    warmup_steps: int,
    total_steps: int,
    dataset: str,
    dummy_eval: bool = False,
) -> dict[str, float]:
    """Trains `model` in place, and returns the content of `eval_results.json` on every rank.

    The arguments are the flags of the same names; `dummy_eval` scores only the first 256 questions. A `run_name` that
    is taken by other starting weights or settings gets a suffix. Raises `InputError` for bad input, and `JobError`
    if the run fails or is told to stop.
    """
    config = Config(
        model_name_or_path=_name_of(model),
        run_name=run_name,
        fsx_prefix=fsx_prefix,
        per_gpu_batch_size=per_gpu_batch_size,
        checkpoint_frequency=checkpoint_frequency,
        validate_frequency=validate_frequency,
        evaluate_frequency=evaluate_frequency,
        learning_rate=learning_rate,
        warmup_steps=warmup_steps,
        total_steps=total_steps,
        dataset=dataset,
        max_eval_samples=_DUMMY_EVAL_QUESTIONS if dummy_eval else None,
    )
    asked = [config.per_gpu_batch_size, config.learning_rate, config.warmup_steps, config.total_steps, dataset]
    while True:
        try:
            return Trainer(config, model=model, tokenizer=tokenizer)._train(ResumeRules(exact_match_only=True))
        except RunConflict:
            # The suffix follows from the weights and settings, so that the same call resumes the same run.
            weights = joining.start().cluster.on_rank_zero(lambda: as_model(model).digest())
            suffix = fingerprint([weights, config.run_name, dummy_eval, asked])
            taken, config = config.run_name, replace(config, run_name=f"{run_name}-{suffix[:8]}")
            log.warning("The name %s is taken by other weights or settings, so this run is %s", taken, config.run_name)


def _name_of(model: Any) -> str:
    return getattr(model, "name_or_path", "") or type(model).__name__


def _as_reusable(examples: Any) -> Any:
    """Turns any iterator of examples into a list, as it could be read only once."""
    if isinstance(examples, dict):
        return {name: _as_reusable(each) for name, each in examples.items()}
    return list(examples) if isinstance(examples, Iterator) else examples

"""The job as an object. The command line and `run_squad_and_get_results` both train through it."""

import copy
import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from squad_job import runtime, watchdog
from squad_job.cluster import launched_as
from squad_job.config import Config, require_one_model, saved_settings
from squad_job.data.selection import select_to_answer
from squad_job.errors import InputError
from squad_job.evaluation.results import log_baselines
from squad_job.model.export import Exporter, copies_of
from squad_job.model.loading import load_weights
from squad_job.model.weights import assign_tensors, named_weights
from squad_job.search.study import SearchPlan, run_search
from squad_job.training.callbacks import Callback
from squad_job.training.held_out import HeldOut
from squad_job.training.identity import ResumeRules
from squad_job.training.loop import Loop
from squad_job.training.optimizer import rate_of
from squad_job.training.outputs import publish_model
from squad_job.training.parts import Parts
from squad_job.training.preparation import Finished, prepare_run
from squad_job.training.publishing import load_everywhere, with_settings
from squad_job.training.workbench import Workbench

log = logging.getLogger(__name__)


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
        runtime.start().together(partial(require_one_model, config))
        if model is not None and config.model_name_or_path == Config.model_name_or_path:
            config = replace(config, model_name_or_path=getattr(model, "name_or_path", "") or type(model).__name__)
        if optimizer is not None:
            rate = rate_of(optimizer)
            config = config if callable(rate) else replace(config, learning_rate=rate)
            schedule = schedule or (rate if callable(rate) else None)
        self.config = config
        self._given = (model, tokenizer)
        train, held_out = _kept(train_examples), _kept(eval_examples)
        self._parts = Parts(train, held_out, optimizer, schedule, compute_loss, compute_metrics, tuple(callbacks))
        self._bench: Workbench | None = None
        self._starting_tensors: dict[str, Any] | None = None
        self._has_trained = False

    @property
    def model(self) -> Any:
        """The transformers TensorFlow model, as trained so far."""
        return self._open().load_model()

    @property
    def tokenizer(self) -> Any:
        return self._open().tokenizer

    def train(self) -> dict[str, float]:
        """Starts, resumes or recalls the run, and returns the content of `eval_results.json`."""
        return self._train(ResumeRules())

    def _train(self, rules: ResumeRules) -> dict[str, float]:
        """For the package's own callers, which have other rules."""
        try:
            return self._start_resume_or_recall(rules)
        finally:
            if not rules.ends_the_process:
                gc.collect()  # Graphs hold cycles, and little of their memory is Python's to count.

    def _start_resume_or_recall(self, rules: ResumeRules) -> dict[str, float]:
        with self._watched(), ExitStack() as cleanup:
            self._go_back_to_the_start()
            prepared = prepare_run(self.config, self._open(), rules, cleanup)
            self._has_trained, self.model.has_random_head = True, False
            if isinstance(prepared, Finished):
                log.info("This run has finished: see %s. To train again, pass --restart", prepared.output_dir)
                load_everywhere(self.model, prepared.output_dir)
                return prepared.results
            return Loop(prepared).run()

    def evaluate(self, examples: Any = None) -> dict[str, float]:
        """Scores the model as it is now, by default on the validation data. It writes no results."""
        with self._watched():
            bench = self._for_answering()
            data = bench.prepare(lambda: bench.select(training=False, eval_examples=examples))
            held_out = HeldOut(bench, bench.evaluator(), data.held_out, lambda: None)
            log_baselines(held_out.results())
            return held_out.scores()

    def predict(self, examples: Any) -> list[dict[str, Any]]:
        """For each question: `id`, `answer`, `score`, and `start` and `end` in characters."""
        with self._watched():
            bench = self._for_answering()
            bench.settle_no_answer_without_labels()
            return bench.answer(bench.cluster.from_first(lambda: select_to_answer(self.config, examples))).summaries()

    def save_model(self, path: str | PathLike[str]) -> None:
        """Writes the model as it is now, as a folder that PyTorch's transformers and `--model` load."""
        bench = self._for_one_pass()
        bench.settle_no_answer()
        settings = saved_settings(bench.config)
        record = {"settings": settings, "has_random_head": getattr(self.model, "has_random_head", False)}

        def save() -> None:
            write_model = Exporter(bench.load_model(), bench.tokenizer).snapshot()
            publish_model(Path(path), record, with_settings(write_model, settings))

        bench.cluster.from_first(save)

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
        """As the search command. Returns `best_config`, `best_value`, `best_trial`, `trials` and `output_dir`."""
        plan = SearchPlan(space, n_trials, metric, direction, backend, trial_scheduler, ranks_per_trial)
        untrained_in_hand = self._bench and self._bench.has_model and not self._has_trained
        own_model = any(part is not None for part in self._given) or self._starting_tensors or untrained_in_hand
        return run_search(self.config, plan, self._parts, self._save_starting_model if own_model else None)

    def _save_starting_model(self, path: Path) -> None:
        current = copies_of(named_weights(self.model))
        try:
            self._go_back_to_the_start()
            self.save_model(path)
        finally:
            assign_tensors(self.model, current, source="memory", seed=0)

    def _watched(self) -> AbstractContextManager[None]:
        return watchdog.watching(self.config.stall_timeout, *launched_as())

    def _open(self) -> Workbench:
        if self._bench is None:
            self._bench = Workbench(self.config, *self._given, parts=self._parts)
        return self._bench

    def _for_one_pass(self) -> Workbench:
        """What one pass settles, such as whether "no answer" is allowed, must not leak into training."""
        self._open().load_model()
        return copy.copy(self._open())

    def _for_answering(self) -> Workbench:
        """Scoring a model before it trains is a common way to get a baseline, so an unfit one is not refused."""
        bench = self._for_one_pass()
        if not self._has_trained and (reason := bench.unfit_to_answer()):
            log.warning("%s", reason)
        return bench

    def _go_back_to_the_start(self) -> None:
        """A run is known by its starting weights, so calling `train` again needs them in order to resume."""
        bench = self._open()
        if not self._has_trained:
            # A model that the caller has had may differ from its files.
            self._starting_tensors = copies_of(named_weights(self.model)) if bench.has_model else None
        elif self._starting_tensors:
            assign_tensors(self.model, self._starting_tensors, source="memory", seed=0)
        elif bench.source:
            load_weights(self.model, bench.source, seed=self.config.seed)


def _kept(examples: Any) -> Any:
    """A stream can be read only once."""
    if isinstance(examples, dict):
        return {name: _kept(each) for name, each in examples.items()}
    return list(examples) if isinstance(examples, Iterator) else examples

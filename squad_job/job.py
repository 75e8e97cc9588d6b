"""The job as two Python functions. TensorFlow is imported when one of them is called."""

import logging
from dataclasses import replace
from os import PathLike
from typing import Any

from squad_job.config import Config
from squad_job.errors import RunConflict
from squad_job.runtime import devices
from squad_job.runtime.files import fingerprint

log = logging.getLogger(__name__)

_DUMMY_EVAL_QUESTIONS = 256


def load_model(model_name_or_path: str | PathLike[str]) -> tuple[Any, Any]:
    """Returns a transformers TensorFlow question-answering model and its fast tokenizer.

    For a type that transformers has no TensorFlow class for, the model is only a handle to pass to this package.
    The name is a Hugging Face Hub name, a folder or a checkpoint. Call this on every rank and before any other
    TensorFlow work: it starts Horovod and pins the rank's GPU.
    """
    config = Config(model_name_or_path=model_name_or_path)  # type: ignore[arg-type]
    cluster = devices.start()
    from squad_job.model.loading import load_weights
    from squad_job.model.memory import require_room
    from squad_job.model.source import open_source

    source = open_source(config, cluster)
    at_its_smallest = replace(config, precision="bf16")
    cluster.on_every_rank(lambda: require_room(source.config, at_its_smallest, cluster.local_size, training=False))
    return load_weights(source, cluster, seed=config.seed, stock=True).for_caller, source.tokenizer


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
        model_name_or_path=getattr(model, "name_or_path", "") or type(model).__name__,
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
    cluster = devices.start()
    from squad_job.model.stock.models import as_model
    from squad_job.runs.comparing import ResumeRules
    from squad_job.trainer import Trainer

    while True:
        try:
            return Trainer(config, model=model, tokenizer=tokenizer)._train(ResumeRules(exact_match_only=True))
        except RunConflict:
            # The suffix follows from the weights and settings, so that the same call resumes the same run.
            weights = cluster.on_rank_zero(lambda: as_model(model).digest())
            suffix = fingerprint([weights, config.run_name, dummy_eval, asked])
            taken, config = config.run_name, replace(config, run_name=f"{run_name}-{suffix[:8]}")
            log.warning("The name %s is taken by other weights or settings, so this run is %s", taken, config.run_name)

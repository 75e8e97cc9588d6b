"""Loads a model's weights, and checks that they, its config and its tokenizer belong together."""

import logging
from collections.abc import Iterator

from squad_job.config import Config
from squad_job.errors import InputError
from squad_job.model.files.tensors import WEIGHTS
from squad_job.model.kernels.execution import choose_precision
from squad_job.model.kernels.operands import DTYPES
from squad_job.model.loading import build_model
from squad_job.model.memory import require_room
from squad_job.model.model_types import decisive_fields, edits_between
from squad_job.model.source import Source, tokenizer_mismatch
from squad_job.model.weights import Model
from squad_job.runs import migrate
from squad_job.runtime.files import checksum_of

log = logging.getLogger(__name__)


def load_weights(source: Source, *, seed: int, stock: bool) -> Model:
    """Loads a source's weights. With `stock`, they go into transformers' class, wherever it has one."""
    assert source.files
    model = build_model(source.files, seed=seed, stock=stock)
    model.mark_head(is_random=model.has_random_head or source.record.get("has_random_head", False))
    migrate.defaults_of_model(source.record).adapt(model)
    return model


def require_can_answer(source: Source, settings: Config) -> None:
    """Refuses a model with the wrong tokenizer, or too large for the memory. It needs no weights to tell."""
    if mismatch := tokenizer_mismatch(source):
        raise InputError(mismatch)
    require_room(source.config, settings, training=False)


def load_to_answer(source: Source, settings: Config) -> Model:
    """Loads the weights in the precision that they will answer in, and refuses a model with no trained head."""
    model = load_weights(source, seed=0, stock=settings.batching == "padded")
    model.hold(DTYPES[choose_precision(settings, source.config.model_type, training=False)])
    if reason := weights_unfit(source, model):
        raise InputError(reason)
    return model


def weights_unfit(source: Source, model: Model) -> str | None:
    """Returns a message if the model has no trained head. It logs a warning if a run's export has been edited."""
    if model.has_random_head:
        return (
            f"{source.name} has no trained question-answering head, so it would guess. Fine-tune it first, and use "
            "that run's output folder."
        )
    if "course" in source.record and (changes := list(_changes_since_export(source, model))):
        log.warning("%s is not as it was trained, so it may answer badly: %s", source.name, "; ".join(changes))
    return None


def _changes_since_export(source: Source, model: Model) -> Iterator[str]:
    record, behaviour = source.record, source.encoder.behaviour
    edits = edits_between(record.get("architecture", {}), decisive_fields(model.config.to_dict()))
    yield from (edit for name, edit in edits.items() if "drop" not in name)  # Dropout is off when a model answers.
    if record["course"].get("tokenizer", {}).get("sha256", behaviour) != behaviour:
        yield "its tokenizer is another"
    weights = source.files.file(WEIGHTS) if source.files and "weights_checksum" in record else None
    if weights and record["weights_checksum"] != checksum_of(weights):
        yield f"{WEIGHTS} is damaged or replaced"

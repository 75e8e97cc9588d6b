"""Whether a model's weights, its config and its tokenizer belong together. If not, it still answers, but badly."""

import logging
from collections.abc import Iterator
from functools import partial

from squad_job.config import Config
from squad_job.errors import InputError
from squad_job.model.config_fields import decisive_fields, edits_between
from squad_job.model.files.finding import ModelFiles
from squad_job.model.files.tensors import WEIGHTS
from squad_job.model.kernels.execution import choose_precision
from squad_job.model.kernels.operands import DTYPES
from squad_job.model.loading import load_weights
from squad_job.model.memory import require_room
from squad_job.model.source import Source
from squad_job.model.weights import Model
from squad_job.runtime.cluster import Cluster
from squad_job.runtime.files import checksum_of

log = logging.getLogger(__name__)

_SAME_VOCABULARY = 0.99  # People add tokens, and rename unused ones.


def load_fit_model(source: Source, cluster: Cluster, speed: Config) -> Model:
    """Refuses one whose answers would be worthless. The weights are loaded only if the tokenizer is right."""
    if mismatch := tokenizer_mismatch(source, cluster):
        cluster.refuse(mismatch)
    cluster.on_every_rank(lambda: require_room(source.config, speed, cluster.local_size, training=False))
    model = load_weights(source, cluster, seed=0, stock=speed.batching == "padded")
    model.hold(DTYPES[choose_precision(speed, source.config.model_type, training=False)])
    if reason := weights_unfit(source, model, cluster):
        cluster.refuse(reason)
    return model


def tokenizer_mismatch(source: Source, cluster: Cluster) -> str | None:
    """For a tokenizer that the user has chosen in place of the model's own."""
    if (
        source.has_own_tokenizer
        or not source.files
        or cluster.on_rank_zero(partial(_tokenizers_agree, source, source.files))
    ):
        return None
    return (
        f"The tokenizer of {source.tokenizer.name_or_path} is not the one that {source.name} was trained with, so the "
        "model would read other words. Drop --tokenizer_name."
    )


def weights_unfit(source: Source, model: Model, cluster: Cluster) -> str | None:
    """Also warns if one of our exports has been changed since."""
    if model.has_random_head:
        return (
            f"{source.name} has no trained question-answering head, so it would guess. Fine-tune it first, and use "
            "that run's output folder."
        )
    if "course" in source.record and (changes := cluster.on_rank_zero(lambda: [*_changes_since_export(source, model)])):
        log.warning("%s is not as it was trained, so it may answer badly: %s", source.name, "; ".join(changes))
    return None


def _tokenizers_agree(source: Source, files: ModelFiles) -> bool:
    if trained_with := source.record.get("course", {}).get("tokenizer"):
        return trained_with["sha256"] == source.encoder.behaviour
    try:
        own, given = files.tokenizer().get_vocab(), source.tokenizer.get_vocab()
    except InputError:  # It has none of its own.
        return True
    return len(own.items() & given.items()) >= _SAME_VOCABULARY * min(len(own), len(given))


def _changes_since_export(source: Source, model: Model) -> Iterator[str]:
    record, behaviour = source.record, source.encoder.behaviour
    edits = edits_between(record.get("architecture", {}), decisive_fields(model.config.to_dict()))
    yield from (edit for name, edit in edits.items() if "drop" not in name)  # Dropout is off when a model answers.
    if record["course"].get("tokenizer", {}).get("sha256", behaviour) != behaviour:
        yield "its tokenizer is another"
    weights = source.files.file(WEIGHTS) if source.files and "weights_checksum" in record else None
    if weights and record["weights_checksum"] != checksum_of(weights):
        yield f"{WEIGHTS} is damaged or replaced"

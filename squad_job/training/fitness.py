"""Whether a model's weights, its config and its tokenizer belong together. If not, it still answers, but badly."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from squad_job.data.checksums import checksum_of
from squad_job.errors import InputError
from squad_job.model.architecture import architecture_of, edits_between
from squad_job.model.source import ModelSource
from squad_job.places import WEIGHTS

_SAME_VOCABULARY = 0.99  # People add tokens, and rename unused ones.


def tokenizer_mismatch(source: ModelSource, record: dict[str, Any], tokenizer: Any, behaviour: str) -> str | None:
    """For a tokenizer that the user has chosen in place of the model's own."""
    if trained_with := record.get("course", {}).get("tokenizer"):
        matches = trained_with["sha256"] == behaviour
    else:
        matches = True
        with suppress(InputError):  # It has none of its own.
            own, given = source.tokenizer().get_vocab(), tokenizer.get_vocab()
            matches = len(own.items() & given.items()) >= _SAME_VOCABULARY * min(len(own), len(given))
    if matches:
        return None
    return (
        f"The tokenizer of {tokenizer.name_or_path} is not the one that {source.name} was trained with, so the model "
        "would read other words. Drop --tokenizer_name."
    )


def changes_since_export(source: ModelSource, record: dict[str, Any], model: Any, behaviour: str) -> Iterator[str]:
    """Of a folder that one of our runs wrote."""
    for edit in edits_between(record.get("architecture", {}), architecture_of(model.config.to_dict())):
        if "drop" not in edit.split()[0]:  # Dropout is off when a model answers.
            yield edit
    if record.get("course", {}).get("tokenizer", {}).get("sha256", behaviour) != behaviour:
        yield "its tokenizer is another"
    weights = source.file(WEIGHTS) if "weights_checksum" in record else None
    if weights and record["weights_checksum"] != checksum_of(weights):
        yield f"{WEIGHTS} is damaged or replaced"

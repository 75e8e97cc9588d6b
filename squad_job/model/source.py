"""What a job starts from, apart from the weights: so a mistake in it costs seconds, not a download."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from squad_job.config.groups import SourceSettings
from squad_job.config.paths import readable_caches_of
from squad_job.data.tokens import TextEncoder
from squad_job.errors import InputError
from squad_job.model.architectures.base import own_architecture
from squad_job.model.files.finding import ModelFiles
from squad_job.model.files.manifest import require_model_if_checkpoint
from squad_job.model.files.tokenizers import as_fast_tokenizer
from squad_job.model.model_types import POSITIONS_AFTER_PADDING
from squad_job.model.weights import Model
from squad_job.runtime.cluster import Cluster


@dataclass(frozen=True)
class Source:
    name: str
    files: ModelFiles | None  # None for a model that a Python caller has given
    config: Any
    record: dict[str, Any]  # of the run that made the model, if it was one of ours
    tokenizer: Any
    encoder: TextEncoder
    has_own_tokenizer: bool  # The user has not chosen another.

    @property
    def revision(self) -> str | None:
        return self.files.revision if self.files else None

    @property
    def trained_with(self) -> dict[str, Any]:
        """The settings of the run that made the model."""
        return self.record.get("settings", {})

    @property
    def longest_window(self) -> int | None:
        positions, architecture = getattr(self.config, "max_position_embeddings", None), own_architecture(self.config)
        after_padding = self.config.model_type in (*POSITIONS_AFTER_PADDING, "mpnet")
        return positions and positions - (architecture.first_position if architecture else 2 * after_padding)


def open_source(
    settings: SourceSettings,
    cluster: Cluster,
    model: Model | None = None,
    tokenizer: Any = None,
    revision: str | None = None,
) -> Source:
    """On every rank. A caller's `model` and `tokenizer`, and a `revision`, take the place of the settings' own."""
    name, caches = settings.model_name_or_path, readable_caches_of(settings)
    files, record = None, {}
    if model is None:
        files = cluster.on_rank_zero(partial(find_model, name, revision or settings.model_revision, caches))
        config, record = cluster.rank_zero_first(files.config), cluster.on_rank_zero(files.record)
    else:
        config = model.config
    is_own = tokenizer is None and not settings.tokenizer_name
    if tokenizer is None:
        own, other = files if is_own else None, settings.tokenizer_name or name
        tokenizer = cluster.rank_zero_first(lambda: (own or ModelFiles.of_tokenizer(other, caches)).tokenizer())
    else:
        tokenizer = cluster.on_every_rank(partial(as_fast_tokenizer, tokenizer))
    source = Source(name, files, config, record, tokenizer, TextEncoder(tokenizer), is_own)
    cluster.on_every_rank(lambda: _require_embeddings_for_all_tokens(source))
    return source


def find_model(name: str, revision: str | None, caches: Sequence[Path]) -> ModelFiles:
    require_model_if_checkpoint(name)
    return ModelFiles.find(name, revision, caches)


def _require_embeddings_for_all_tokens(source: Source) -> None:
    types = getattr(source.config, "type_vocab_size", 0)
    if len(source.tokenizer) > source.config.vocab_size or (types and types <= max(source.encoder.frame.types)):
        raise InputError(
            f"The tokenizer of {source.tokenizer.name_or_path} gives tokens that {source.name} has no embedding for. "
            "Use the tokenizer that the model was trained with (--tokenizer_name)."
        )

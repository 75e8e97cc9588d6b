"""What a job starts from, apart from the weights: so a mistake in it costs seconds, not a download."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from squad_job.config.groups import SourceSettings
from squad_job.config.paths import readable_caches_of
from squad_job.data.prompts.chat import PLAIN_TEXT, Chat, Wrapping
from squad_job.data.tokens import TextEncoder
from squad_job.errors import InputError
from squad_job.model.files.finding import ModelFiles, h5_files_behind, is_onnx_folder
from squad_job.model.files.manifest import require_model_if_checkpoint
from squad_job.model.files.multi_span_mark import is_marked_multi_span
from squad_job.model.files.plain_tokenizer import PlainTokenizer
from squad_job.model.model_types import LLAMAS, first_position
from squad_job.runtime import libraries
from squad_job.runtime.cluster import Cluster
from squad_job.runtime.files import read_json

if TYPE_CHECKING:
    from squad_job.model.weights import Model


@dataclass(frozen=True)
class Source:
    name: str
    files: ModelFiles | None  # None for a model that a Python caller has given
    config: Any
    record: dict[str, Any]  # of the run that made the model, if it was one of ours
    tokenizer: Any
    encoder: TextEncoder
    has_own_tokenizer: bool  # The user has not chosen another.
    is_multi_span: bool  # as it was opened, for training in place may change its config
    is_onnx: bool = False  # Then nothing here imports TensorFlow or transformers.

    @property
    def revision(self) -> str | None:
        return self.files.revision if self.files else None

    @property
    def trained_with(self) -> dict[str, Any]:
        """The settings of the run that made the model."""
        return self.record.get("settings", {})

    @property
    def is_from_a_run(self) -> bool:
        return "run_name" in self.record or bool(self.record.get("onnx", {}).get("run_name"))

    @cached_property
    def wrapping(self) -> Wrapping:
        """Says how a message becomes a prompt. Only Llama's family uses a chat template: stored GPT-2 runs had none."""
        is_chat = self.config.model_type in LLAMAS and self.tokenizer.chat_template
        return Chat.of(self.tokenizer) if is_chat else PLAIN_TEXT

    @property
    def longest_window(self) -> int | None:
        """None if the model's positions have no end, which XLNet's config says with -1."""
        positions = getattr(self.config, "max_position_embeddings", None) or 0
        first = first_position(self.config)
        return self.record.get("onnx", {}).get("longest_window", positions - first if positions > 0 else None)


def open_source(
    settings: SourceSettings,
    cluster: Cluster,
    model: "Model | None" = None,
    tokenizer: Any = None,
    revision: str | None = None,
    *,
    only_to_answer: bool = False,
) -> Source:
    """On every rank. A caller's `model` and `tokenizer`, and a `revision`, take the place of the settings' own."""
    name, caches = settings.model_name_or_path, readable_caches_of(settings)
    if model is not None:
        cluster.on_every_rank(partial(_require_only_its_own_weights, model.config))
        return _with_tokenizer(settings, cluster, None, model.config, {}, tokenizer)
    files = cluster.on_rank_zero(partial(find_model, name, revision or settings.model_revision, caches))
    record = cluster.on_rank_zero(files.record)
    if not cluster.on_rank_zero(lambda: "onnx" in record or is_onnx_folder(name)):
        libraries.disarm_triton()
        return _with_tokenizer(settings, cluster, files, cluster.rank_zero_first(files.config), record, tokenizer)
    if not only_to_answer:
        cluster.refuse(
            f"{name} is an ONNX export, which works only as the model of evaluate, predict, serve and Predictor. Give "
            "the model that it was exported from."
        )
    if settings.tokenizer_name:
        cluster.refuse(f"{name} is an ONNX export, which has its own tokenizer. Drop --tokenizer_name.")
    return cluster.rank_zero_first(partial(_onnx_source, files, record))


def _with_tokenizer(
    settings: SourceSettings,
    cluster: Cluster,
    files: ModelFiles | None,
    config: Any,
    record: dict[str, Any],
    tokenizer: Any,
) -> Source:
    from squad_job.model.files.tokenizers import as_fast_tokenizer

    name, caches = settings.model_name_or_path, readable_caches_of(settings)
    is_own = tokenizer is None and not settings.tokenizer_name
    if tokenizer is None:
        own, other = files if is_own else None, settings.tokenizer_name or name
        tokenizer = cluster.rank_zero_first(lambda: (own or ModelFiles.of_tokenizer(other, caches)).tokenizer())
    else:
        tokenizer = cluster.on_every_rank(partial(as_fast_tokenizer, tokenizer))
    source = Source(
        name, files, config, record, tokenizer, TextEncoder(tokenizer), is_own, is_marked_multi_span(config)
    )
    cluster.on_every_rank(lambda: _require_embeddings_for_all_tokens(source))
    return source


def _onnx_source(files: ModelFiles, record: dict[str, Any]) -> Source:
    fields = read_json(files.file("config.json") or Path(files.name, "config.json"))
    if not isinstance(fields, dict) or "model_type" not in fields:
        raise InputError(f"The config.json of {files.name} names no model_type. Export the model again.")
    tokenizer = PlainTokenizer.read(files)
    config, encoder = SimpleNamespace(**fields), TextEncoder(tokenizer)
    return Source(
        files.name,
        files,
        config,
        record,
        tokenizer,
        encoder,
        has_own_tokenizer=True,
        is_multi_span=is_marked_multi_span(config),
        is_onnx=True,
    )


def find_model(name: str, revision: str | None, caches: Sequence[Path]) -> ModelFiles:
    require_model_if_checkpoint(name)
    return ModelFiles.find(name, revision, caches)


def _require_only_its_own_weights(config: Any) -> None:
    """Refuses a caller's model that came from an h5 file with external storage, which transformers follows."""
    from squad_job.model.files.tensors import require_self_contained

    for path in h5_files_behind(config):
        require_self_contained(path)


def _require_embeddings_for_all_tokens(source: Source) -> None:
    types = getattr(source.config, "type_vocab_size", 0)
    if len(source.tokenizer) > source.config.vocab_size or (types and types <= max(source.encoder.frame.types)):
        raise InputError(
            f"The tokenizer of {source.tokenizer.name_or_path} gives tokens that {source.name} has no embedding for. "
            "Use the tokenizer that the model was trained with (--tokenizer_name)."
        )

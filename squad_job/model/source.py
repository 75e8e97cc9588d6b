"""Opens a model's config, record and tokenizer, but not its weights, so that a mistake costs no download."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from squad_job.config.groups import SourceSettings
from squad_job.config.paths import readable_caches_of
from squad_job.data.chat import PLAIN_TEXT, Chat, Wrapping
from squad_job.data.tokens import TextEncoder
from squad_job.errors import InputError
from squad_job.model.files.finding import ONNX, ModelFiles, h5_files_behind, is_onnx_folder
from squad_job.model.files.manifest import require_model_if_checkpoint
from squad_job.model.files.record import RunRecord
from squad_job.model.files.tokenizers import FAST_TOKENIZER, TOKENIZER_CONFIG, PlainTokenizer, as_fast_tokenizer
from squad_job.model.model_types import LLAMAS, first_position, is_marked_multi_span
from squad_job.runtime import libraries
from squad_job.runtime.files import read_json

_SAME_VOCABULARY = 0.99  # People add tokens, and rename unused ones.


@dataclass(frozen=True)
class Source:
    name: str
    files: ModelFiles | None  # None for a model that a Python caller has given
    config: Any
    record: RunRecord  # of the run that made the model, if it was one of ours
    tokenizer: Any
    encoder: TextEncoder
    is_multi_span: bool  # as it was opened, for training in place may change its config
    has_own_tokenizer: bool  # The user has not chosen another.

    @property
    def is_onnx(self) -> bool:
        """Whether it is an ONNX export, for which nothing here imports TensorFlow or transformers."""
        return isinstance(self.tokenizer, PlainTokenizer)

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
        """The most tokens that the model has positions for. None means no limit, which XLNet's config gives as -1."""
        positions = getattr(self.config, "max_position_embeddings", None) or 0
        first = first_position(self.config)
        return self.record.get("onnx", {}).get("longest_window", positions - first if positions > 0 else None)

    def download_weights(self) -> list[Path]:
        """Returns the local paths of the weights, which it first downloads if they are on the Hub."""
        assert self.files
        if not self.is_onnx:
            return self.files.weight_files()
        if not (path := self.files.file(ONNX)):
            raise InputError(f"{self.name} has lost its {ONNX}. Copy or export it again.")
        return [path]


def find_model(settings: SourceSettings) -> ModelFiles:
    require_model_if_checkpoint(settings.model_name_or_path)
    return ModelFiles.find(settings.model_name_or_path, settings.model_revision, readable_caches_of(settings))


def open_source(
    settings: SourceSettings, files: ModelFiles | None = None, tokenizer: Any = None, *, allow_onnx: bool = False
) -> Source:
    """Opens `files`, or else the model that the settings name. A caller's `tokenizer` replaces the model's."""
    files = files or find_model(settings)
    record = files.record()
    if not ("onnx" in record or is_onnx_folder(files.name)):
        libraries.avoid_triton_crash()
        return _with_tokenizer(settings, files, files.config(), record, tokenizer)
    if not allow_onnx:
        raise InputError(
            f"{files.name} is an ONNX export, which works only as the model of evaluate, predict, serve and Predictor. "
            "Give the model that it was exported from."
        )
    if settings.tokenizer_name:
        raise InputError(f"{files.name} is an ONNX export, which has its own tokenizer. Drop --tokenizer_name.")
    return _onnx_source(files, record)


def source_of_model(settings: SourceSettings, config: Any, tokenizer: Any) -> Source:
    """Describes a Python caller's model. It refuses one from an h5 file with external storage, which reads any file."""
    from squad_job.model.files.tensors import require_self_contained

    for path in h5_files_behind(config):
        require_self_contained(path)
    return _with_tokenizer(settings, None, config, {}, tokenizer)


def tokenizer_mismatch(source: Source) -> str | None:
    """Returns a message if the user has chosen a tokenizer that the model was not trained with."""
    if source.has_own_tokenizer or not source.files or _tokenizers_agree(source, source.files):
        return None
    return (
        f"The tokenizer of {source.tokenizer.name_or_path} is not the one that {source.name} was trained with, so the "
        "model would read other words. Drop --tokenizer_name."
    )


def _tokenizers_agree(source: Source, files: ModelFiles) -> bool:
    if trained_with := source.record.get("course", {}).get("tokenizer"):
        return trained_with["sha256"] == source.encoder.behaviour
    try:
        own, given = files.tokenizer().get_vocab(), source.tokenizer.get_vocab()
    except InputError:  # It has none of its own.
        return True
    return len(own.items() & given.items()) >= _SAME_VOCABULARY * min(len(own), len(given))


def _with_tokenizer(
    settings: SourceSettings, files: ModelFiles | None, config: Any, record: RunRecord, tokenizer: Any
) -> Source:
    name, is_own = settings.model_name_or_path, tokenizer is None and not settings.tokenizer_name
    if tokenizer is not None:
        tokenizer = as_fast_tokenizer(tokenizer)
    elif files and is_own:
        tokenizer = files.tokenizer()
    else:
        tokenizer = ModelFiles.of_tokenizer(settings.tokenizer_name or name, readable_caches_of(settings)).tokenizer()
    encoder, types = TextEncoder(tokenizer), getattr(config, "type_vocab_size", 0)
    if len(tokenizer) > config.vocab_size or (types and types <= max(encoder.frame.types)):
        raise InputError(
            f"The tokenizer of {tokenizer.name_or_path} gives tokens that {name} has no embedding for. "
            "Use the tokenizer that the model was trained with (--tokenizer_name)."
        )
    return Source(name, files, config, record, tokenizer, encoder, is_marked_multi_span(config), is_own)


def _onnx_source(files: ModelFiles, record: RunRecord) -> Source:
    fields = read_json(files.file("config.json") or Path(files.name, "config.json"))
    if not isinstance(fields, dict) or "model_type" not in fields:
        raise InputError(f"The config.json of {files.name} names no model_type. Export the model again.")
    tokenizer = PlainTokenizer.read(files.name, files.file(FAST_TOKENIZER), files.file(TOKENIZER_CONFIG))
    config, encoder = SimpleNamespace(**fields), TextEncoder(tokenizer)
    is_multi_span = is_marked_multi_span(config)
    return Source(files.name, files, config, record, tokenizer, encoder, is_multi_span, has_own_tokenizer=True)

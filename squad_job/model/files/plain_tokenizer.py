"""An ONNX export's tokenizer, read without transformers, whose import takes longer than the rest of start-up."""

from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer

from squad_job.errors import InputError, first_line
from squad_job.model.files.finding import ModelFiles
from squad_job.runtime.files import read_json


@dataclass(frozen=True)
class PlainTokenizer:
    """What answering needs of a fast tokenizer, under transformers' names."""

    name_or_path: str
    backend_tokenizer: Tokenizer
    cls_token_id: int | None
    pad_token_id: int | None
    model_input_names: list[str]

    def __len__(self) -> int:
        return self.backend_tokenizer.get_vocab_size()

    @classmethod
    def read(cls, files: ModelFiles) -> "PlainTokenizer":
        definition, described = files.file("tokenizer.json"), files.file("tokenizer_config.json")
        if not (definition and described):
            raise InputError(f"{files.name} lacks tokenizer.json or tokenizer_config.json. Export the model again.")
        fields = read_json(described)
        try:
            backend = Tokenizer.from_file(str(definition))
            ids = [backend.token_to_id(_text_of(fields.get(f"{role}_token"))) for role in ("cls", "pad")]
        except Exception as error:  # The library raises a plain Exception.
            raise InputError(
                f"Cannot load the tokenizer of {files.name} ({first_line(error)}). Export the model again."
            ) from None
        names = fields.get("model_input_names", ["input_ids", "token_type_ids", "attention_mask"])
        return cls(files.name, backend, ids[0], ids[1], names)


def _text_of(token: Any) -> str:
    return token["content"] if isinstance(token, dict) else token or ""

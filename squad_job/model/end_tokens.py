"""The tokens that end a generated answer, for the job's own generation and for PyTorch's."""

from typing import Any

import numpy as np

from squad_job.data.chat import end_of_turn
from squad_job.model.model_types import DECODERS, LLAMAS


def end_ids(config: Any, tokenizer: Any) -> list[int]:
    """Lists the tokens at which generation stops. The first is the one that ends a target in training."""
    found = [tokenizer.eos_token_id]
    if config.model_type in LLAMAS:
        found += [*np.ravel(config.eos_token_id).tolist(), end_of_turn(tokenizer)]
    return [each for each in dict.fromkeys(found) if each is not None]


def generation_config(config: Any, tokenizer: Any) -> dict[str, Any]:
    """Returns the fields of generation_config.json: the special tokens, and no option that would change an answer."""
    ends = end_ids(config, tokenizer)
    fields = {
        "bos_token_id": config.bos_token_id,
        "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
        "pad_token_id": config.pad_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
        "decoder_start_token_id": None if config.model_type in DECODERS else config.decoder_start_token_id or 0,
    }
    return {name: value for name, value in fields.items() if value is not None}

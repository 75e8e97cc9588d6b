"""Measures a decoder's peak memory with each method, and projects what larger ones need on a device.

python -m benchmarks.decoder_memory dev-v1.1.json
"""

import argparse
import tempfile

from transformers import LlamaConfig

from benchmarks.methods import run
from benchmarks.speed.decoders import SMOLLM2
from benchmarks.tables import table
from squad_job.model.architectures.llama import Llama
from squad_job.model.files.finding import ModelFiles
from squad_job.model.memory import BADAM, FULL, LORA, least_bytes

_LLAMA_3 = {"vocab_size": 128_256, "num_attention_heads": 32, "num_key_value_heads": 8}
LARGER = {
    "1B": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8B": {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32},
}
_CHECKPOINTING = f"{LORA} --gradient_checkpointing"
FLAGS = {LORA: LORA, FULL: "", BADAM: BADAM, _CHECKPOINTING: _CHECKPOINTING}


def peak_with(flags: str, file: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        words = ["--model", SMOLLM2, "--train_file", file, "--validation_file", file, "--fsx_prefix", folder]
        words += ["--precision", "bf16", "--batch_size", 4, "--max_eval_samples", 1, "--max_new_tokens", 2]
        return run(*words, "--total_steps", 2, "--max_train_samples", 64, *flags.split())[1]


def kept_values(model: Llama, *, checkpointing: bool) -> int:
    """About how many 16-bit values of a token the backward pass needs kept. A residual counts twice."""
    hidden, layers = model.config.hidden_size, len(model.layers)
    of_a_layer = 10 * hidden + 2 * model.config.intermediate_size
    return of_a_layer + (layers - 1) * (3 * hidden if checkpointing else of_a_layer)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.decoder_memory", description=__doc__)
    parser.add_argument("file")
    file, rows = parser.parse_args().file, []
    models = [
        Llama(ModelFiles.find(SMOLLM2).config()),
        *(Llama(LlamaConfig(**_LLAMA_3 | own)) for own in LARGER.values()),
    ]
    for name, flags in FLAGS.items():
        method, checkpointing = (LORA, True) if name == _CHECKPOINTING else (name, False)
        batch = [2 * 4 * 256 * kept_values(model, checkpointing=checkpointing) for model in models]
        needs = [(least_bytes(model, method, "bf16") + own) / 1e9 for model, own in zip(models, batch, strict=True)]
        rows.append([name, *(f"{size:.1f} GB" for size in (peak_with(flags, file), *needs))])
    header = ["Method", "135M, the process's peak", *(f"{size}, projected" for size in ("135M", *LARGER))]
    table("Memory in bf16, at four windows a step", header, rows)


if __name__ == "__main__":
    main()

"""Stores this release's sample of each format: `python -m tests.stored.make`. It never replaces an earlier one."""

import shutil
import subprocess
import sys
from pathlib import Path

import torch
from tokenizers import BertWordPieceTokenizer
from transformers import BertConfig, BertForQuestionAnswering, BertTokenizerFast

from squad_job import __version__
from tests import tiny

# Records hold their folder's path, so it is one that says nothing about the machine.
WORK = Path("/tmp/stored")
QUESTIONS = """\
question,context,answer
when does the ferry leave,the ferry leaves the north pier at seven,at seven
where does the ferry leave,the ferry leaves the north pier at seven,the north pier
who pays,the ferry leaves the north pier at seven,
who pays,members pay at the gate,members
where do members pay,members pay at the gate,the gate
"""
COMMON = (
    "--train_file questions.csv --validation_file questions.csv --fsx_prefix . --total_steps 6 --batch_size 2 "
    "--learning_rate 0.01 --adam_epsilon 1e-4 --dropout 0 --precision fp32 --max_seq_length 64 --logging_steps 2 "
    "--report_to none --eager"
)
SPANS = "--model base --doc_stride 8"
# The checkpoint at step 3 falls between two logs, and inside a block of BAdam.
RUNS = {
    "full": f"{SPANS} --evaluate_frequency 2 --weight_decay 0.1",
    "adapter": f"{SPANS} --lora_rank 2 --lora_init pissa",
    "block": f"{SPANS} --badam_switch_steps 2 --teacher exports/full",
    "writer": "--model base-writer --max_new_tokens 8",
}


def save_base(folder):
    tokens = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *sorted(set(QUESTIONS.replace(",", " ").split()))]
    backend = BertWordPieceTokenizer({token: number for number, token in enumerate(tokens)})
    BertTokenizerFast(tokenizer_object=backend._tokenizer).save_pretrained(folder)
    torch.manual_seed(0)
    config = BertConfig(len(tokens), 8, 2, 2, 8, max_position_embeddings=64, initializer_range=0.3, pad_token_id=1)
    BertForQuestionAnswering(config).save_pretrained(folder)


def squad_job(words):
    subprocess.run([sys.executable, "-m", "squad_job", *words.split()], cwd=WORK, check=True)


def main():
    target = Path(__file__).with_name(f"release-{__version__}")
    if target.exists():
        sys.exit(f"{target} is stored already, and must stay as it is.")
    WORK.mkdir()
    (WORK / "questions.csv").write_text(QUESTIONS)
    (WORK / "space.yaml").write_text("weight_decay: {low: 0, high: 0.1}\n")
    save_base(WORK / "base")
    tiny.save_generator(WORK / "base-writer", "gpt2", n_embd=4, n_layer=1, n_head=2)
    for name, own in RUNS.items():
        places = f"--name {name} --output_dir exports/{name} --checkpoint_dir checkpoints --logging_dir logs/{name}"
        squad_job(f"{COMMON} {own} {places} --save_steps 3 --save_total_limit 0")
    members = "--ensemble exports/full exports/adapter --fit_ensemble questions.csv"
    squad_job(f"evaluate {members} --validation_file questions.csv --fsx_prefix . --output_dir ensemble")
    squad_job(f"search {COMMON} {SPANS} --space space.yaml --n_trials 1 --output_dir study")
    shutil.copytree(WORK, target, ignore=shutil.ignore_patterns("cache", "*-step[!3].ckpt", "log.txt", "lock"))
    shutil.rmtree(WORK)


if __name__ == "__main__":
    main()

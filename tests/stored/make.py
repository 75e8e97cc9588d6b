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
from tests.elastic.fleet import Fleet
from tests.harness import Job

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
# Enough new questions for a calibration and an ensemble's weights. The last five are model-labelled.
MANY = "question,context,answer,document,labelled_by\n" + "".join(
    f"{'at ' * (1 + n // 5)}{question},{'at ' * (1 + n // 5)}{rest},note {n // 10},{'model' * (n >= 45)}\n"
    for n, (question, rest) in enumerate([line.split(",", 1) for line in QUESTIONS.splitlines()[1:]] * 10)
)
FILES = "--train_file questions.csv --validation_file questions.csv"
COMMON = (
    "--fsx_prefix . --total_steps 6 --batch_size 2 "
    "--learning_rate 0.01 --adam_epsilon 1e-4 --dropout 0 --precision fp32 --max_seq_length 64 --logging_steps 2 "
    "--report_to none --eager"
)
SPANS = "--model base --doc_stride 8"
DECODER = "--model base-decoder --max_new_tokens 8 --max_seq_length 128"
# The checkpoint at step 3 falls between two logs, and inside a block of BAdam.
RUNS = {
    "full": f"{SPANS} --evaluate_frequency 2 --weight_decay 0.1",
    "adapter": f"{SPANS} --lora_rank 2 --lora_init pissa",
    "block": f"{SPANS} --badam_switch_steps 2 --teacher exports/full",
    "writer": "--model base-writer --max_new_tokens 8",
    "tags": f"{SPANS} --multi_span --negative_ratio 1",
    "decoder-adapter": f"{DECODER} --lora_rank 2",
    "decoder-block": f"{DECODER} --badam_switch_steps 2 --precision bf16",
    "elastic": f"{SPANS} --global_batch_size 2",
    "folds": f"{SPANS} --train_file many.csv --folds 2 --add_unanswerable 0.2 --layerwise_lr_decay 0.5",
}
DRAFT = (
    "draft --model exports/full --question_file asked.txt --context_file note.txt --version_2_with_negative false "
    "--fsx_prefix . --output_dir draft --eager"
)
LEFT_OUT = ("cache", "*-step[!3].ckpt", "log.txt", "lock", "hosts", "discover.sh", "faults", "mark*", "log", "log.out")


def save_base(folder):
    tokens = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *sorted(set(QUESTIONS.replace(",", " ").split()))]
    backend = BertWordPieceTokenizer({token: number for number, token in enumerate(tokens)})
    BertTokenizerFast(tokenizer_object=backend._tokenizer).save_pretrained(folder)
    torch.manual_seed(0)
    config = BertConfig(len(tokens), 8, 2, 2, 8, max_position_embeddings=64, initializer_range=0.3, pad_token_id=1)
    BertForQuestionAnswering(config).save_pretrained(folder)


def squad_job(words):
    subprocess.run([sys.executable, "-m", "squad_job", *words.split()], cwd=WORK, check=True)


def lose_a_rank(words):
    (job := Job(WORK)).flags = {}
    fleet = Fleet(job, 2)
    fleet.run(fleet.kill_at(1, rank=1), command=words.split()).succeeded()


def main():
    target = Path(__file__).with_name(f"release-{__version__}")
    if target.exists():
        sys.exit(f"{target} is stored already, and must stay as it is.")
    WORK.mkdir()
    (WORK / "questions.csv").write_text(QUESTIONS)
    (WORK / "many.csv").write_text(MANY)
    (WORK / "note.txt").write_text("the ferry leaves the north pier at seven")
    (WORK / "asked.txt").write_text("when does the ferry leave\n")
    (WORK / "space.yaml").write_text("weight_decay: {low: 0, high: 0.1}\n")
    save_base(WORK / "base")
    tiny.save_generator(WORK / "base-writer", "gpt2", n_embd=4, n_layer=1, n_head=2)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    tiny.save_generator(WORK / "base-decoder", "llama", tiny.CHAT, **sizes)
    for name, own in RUNS.items():
        places = f"--name {name} --output_dir exports/{name} --checkpoint_dir checkpoints --logging_dir logs/{name}"
        run = lose_a_rank if name == "elastic" else squad_job
        run(f"{'' if '--train_file' in own else FILES} {COMMON} {own} {places} --save_steps 3 --save_total_limit 0")
    members = "--ensemble exports/full exports/adapter --fit_ensemble many.csv"
    squad_job(f"evaluate {members} --validation_file questions.csv --fsx_prefix . --output_dir ensemble")
    squad_job("export --model exports/folds --fsx_prefix . --output_dir onnx")
    squad_job("predict --model exports/folds --input questions.csv --fsx_prefix . --output_dir answers --eager")
    squad_job(DRAFT)
    for backend, folder in (("optuna", "study"), ("ray", "ray-study")):
        squad_job(
            f"search {FILES} {COMMON} {SPANS} --space space.yaml --n_trials 1 --backend {backend} --output_dir {folder}"
        )
    shutil.copytree(WORK, target, ignore=shutil.ignore_patterns(*LEFT_OUT))
    shutil.rmtree(WORK)


if __name__ == "__main__":
    main()

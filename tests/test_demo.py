import re

import pytest

from squad_job.demo.harbour import FOR_TRAINING, HELD_OUT, QUESTIONS, make_examples
from tests.harness import python


def assert_only_training_gives_the_demos_score(printed):
    before, threshold, after = map(float, re.findall(r"(?:fine-tuning|threshold) +[\d.]+ +([\d.]+)", printed))
    assert before <= threshold < after - 25
    assert printed.split()[-2:] == ["after:", "granite"]


def test_each_answer_is_the_last_value_that_the_note_gives_for_its_code():
    codes = {question: code for code, question in QUESTIONS.items()}
    examples = make_examples(HELD_OUT, notes=40)
    for each in examples:
        values = list(re.finditer(rf"\b{codes[each.question]} (.+?)(,|\. |\.$)", each.context))[-1:]
        assert [(answer.text, answer.start) for answer in each.answers] == [(v[1], v.start(1)) for v in values]
    assert 0.1 < sum(each.unanswerable for each in examples) / len(examples) < 0.4


def test_no_held_out_answer_is_in_the_training_notes():
    taught, held_out = (
        {a.text for each in make_examples(words, 240) for a in each.answers} for words in (FOR_TRAINING, HELD_OUT)
    )
    assert not taught & held_out


@pytest.mark.slow
def test_the_demo_takes_a_users_own_model_and_file(tiny_model, tmp_path):
    (tmp_path / "mine.csv").write_text("question,context,answer\nWho pays?,Members pay.,Members\n")
    flags = ["--model", tiny_model, "--train_file", "mine.csv", "--validation_file", "mine.csv", "--eager"]
    outcome = python(
        "-m",
        "squad_job.demo",
        *flags,
        "--max_steps",
        1,
        "--max_seq_length",
        96,
        "--doc_stride",
        16,
        "--fsx_prefix",
        tmp_path,
        cwd=tmp_path,
    ).succeeded()
    assert outcome.stdout.split()[:3] == ["1", "held-out", "questions"]

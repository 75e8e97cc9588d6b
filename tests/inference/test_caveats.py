"""Scores that would mislead come with a warning, in the log, the report and the card."""

import json
import math
import shutil
from types import SimpleNamespace

import pytest
import yaml

from squad_job.data.examples import Example, Span
from squad_job.data.overlap import Overlap, training_hashes
from squad_job.data.reading.reader import read_examples
from squad_job.runs.checkpoints.progress import Log
from squad_job.runs.scoring import update_run
from squad_job.training.publishing import loss_warning
from tests import tiny
from tests.evaluation.test_report import Page

EAGER = True


def card_of(job):
    return (job.output / "README.md").read_text().replace("\\", "")


def report_of(folder):
    return "".join(text for _, text in Page((folder / "eval_report.html").read_text()).texts)


def accounts_of(job, outcome):
    return [outcome.succeeded().stderr, report_of(job.output), card_of(job)]


@pytest.fixture(scope="module")
def sound(new_job):
    job = new_job(version_2_with_negative=False)
    job.outcome = job.run()
    return job


@pytest.fixture
def copy_of_sound(sound, new_job):
    job = new_job(version_2_with_negative=False)
    shutil.copytree(sound.prefix, job.prefix, dirs_exist_ok=True)
    return job


def test_held_out_data_and_a_sound_rate_give_no_such_warning(sound):
    for account in accounts_of(sound, sound.outcome):
        assert "training data, so" not in account
        assert "Training has failed" not in account


def test_validating_on_trained_contexts_is_counted_and_the_export_remembers_them(job, tmp_path):
    pier = ("Members pay at the pier.", ("Who pays?", "Members"), ("Where?", "the pier"))
    train = tiny.write_squad(tmp_path / "train.json", pier)
    retyped = ("members  pay at the Pier.", ("What do they do?", "pay"), ("Who?", "members"))
    dev = tiny.write_squad(tmp_path / "dev.json", retyped, ("It leaves at seven.", ("When?", "seven")))
    warning = "2 of 3 have a context that is also in the training data"
    for account in accounts_of(job, job.run(train_file=train, validation_file=dev, total_steps=1)):
        assert warning in account
    later = job.run("evaluate", model=job.output, train_file=None, validation_file=dev, output_dir="later")
    assert warning in later.succeeded().stderr
    assert warning in report_of(job.prefix / "later")


def test_a_trained_question_under_another_context_counts_only_with_the_same_answer():
    def asked(context, answer):
        return Example("", "When does it leave?", context, (Span(answer, context.index(answer)),))

    train = [asked("It leaves at seven.", "seven")]
    scored = [asked("At seven it leaves.", "seven"), asked("The bus goes at noon.", "noon")]
    assert Overlap.of(scored, training_hashes(train)).warning.startswith("1 of 2 are also in the training data")
    assert Overlap.of(scored[1:], training_hashes(train)).warning is None
    form = [*train, asked("It leaves at ten.", "ten")]
    assert Overlap.of(scored, training_hashes(form)).warning is None


def test_squads_own_split_gives_no_warning(real_data):
    train, dev = (read_examples(real_data / "squad" / name) for name in ("train-v1.1.rebuilt.json", "dev-v1.1.json"))
    assert Overlap.of(dev, training_hashes(train)).warning is None


def test_a_rate_that_ruins_the_model_is_warned_of_in_the_log_and_the_card(job):
    outcome = job.run(learning_rate=3).succeeded()
    for account in (outcome.stderr, card_of(job), job.run(learning_rate=3).succeeded().stderr):
        assert "Training has failed" in account
        assert "--learning_rate" in account


@pytest.mark.parametrize(
    ("curve", "held_out", "has_failed"),
    [
        ([5, 3, 1], 1.5, False),
        ([5, 2, 0.01], 9, False),  # overfitted
        ([5, 5, 5], 5, False),  # too short to tell
        ([5, 300, 90], 90, True),
        ([5, 35, 28], 4.7, True),  # Without dropout, its huge weights happen to give a blind guess.
        ([5, 3, 5], 5, True),  # It learnt, and then collapsed.
        ([5] * 300, 5, True),
    ],
)
def test_which_losses_show_that_training_has_failed(curve, held_out, has_failed):
    history = [Log(step, 0, {"train_loss": loss}) for step, loss in enumerate(curve, 1)]
    assert bool(loss_warning(held_out, history, math.log(150))) == has_failed


def test_answers_that_fit_in_no_window_are_counted(job, tmp_path):
    words = " ".join("b" * 30)
    dev = tiny.write_squad(tmp_path / "dev.json", (f"c {words} d", ("a", words), ("a a", "c")))
    outcome = job.run("evaluate", validation_file=dev, max_seq_length=24, doc_stride=4, output_dir="out")
    for account in (outcome.succeeded().stderr, report_of(job.prefix / "out")):
        assert "1 of 2 have an answer that fits whole in no window" in account


def test_a_model_that_never_answers_is_shown_up(job):
    questions = [q for a in json.loads(tiny.DEV.read_text())["data"] for p in a["paragraphs"] for q in p["qas"]]
    baseline = 100 * sum(not question["answers"] for question in questions) / len(questions)
    log, report, card = accounts_of(job, job.run(null_score_diff_threshold=-1000, total_steps=1))
    for account in (log, report, card):
        assert f"F1 is {baseline:.1f}, which is no better than never answering ({baseline:.1f})" in account
    assert f"{baseline:.1f}F1 of never answering" in report


def test_nearly_all_of_cuads_windows_are_negative_and_the_log_and_the_report_say_so(job, real_data):
    contracts = real_data / "cuad" / "test.first5contracts.json"
    outcome = job.run("evaluate", validation_file=contracts, max_eval_samples=5, max_query_length=16, output_dir="out")
    for account in (outcome.succeeded().stderr, report_of(job.prefix / "out")):
        assert "nearly all windows hold no answer" in account
        assert "never answering" in account


def test_evaluating_into_a_runs_own_folder_keeps_its_results_card_and_record_in_step(copy_of_sound, sound, tmp_path):
    job = copy_of_sound
    with (job.output / "README.md").open("a") as card:
        card.write("\n## Our notes\n\nKeep this.\n")
    other = tiny.write_squad(tmp_path / "other.json", ("seven", ("When?", "seven")))
    outcome = job.run("evaluate", model=job.output, validation_file=other, output_dir=job.output)

    assert outcome.json["total"] == 1
    assert outcome.json == job.result("eval_results.json") == job.result("squad_job.json")["results"]
    card = card_of(job)
    assert "| `total` | 1 |" in card
    assert "Keep this." in card
    assert yaml.safe_load(card.split("## Data")[1].split("##")[0])["validation"] == "other.json, 1 questions"
    assert all(each in outcome.stderr for each in ("are replaced by these", "eval_results.json", "README.md"))

    assert job.run().json == sound.result("eval_results.json") == job.result("eval_results.json")


@pytest.mark.parametrize(
    ("own", "scored", "listed"),
    [
        (["", "b"], ["", "b"], [("dev.json (1 questions)", 10)]),
        (["a", "b"], ["b"], [("b.json (2 questions)", 20)]),
        (["", "b"], ["b"], []),
        (["a", "b"], ["new", "b"], []),
    ],
)
def test_the_hub_never_lists_one_sets_scores_under_anothers_name(tmp_path, own, scored, listed):
    files = [f"eval_{name}_results.json" if name else "eval_results.json" for name in own]
    for number, file in enumerate(files, 1):
        (tmp_path / file).write_text(json.dumps({"exact": 0, "f1": 10 * number, "total": number}))
    record = {
        "run_name": "run",
        "files": files,
        "settings": {},
        "results": {"f1": 0},
        "course": {"training data": {"name": "train"}},
    }
    (tmp_path / "squad_job.json").write_text(json.dumps(record | {"judging": {"validation data": {"name": "old"}}}))
    (tmp_path / "README.md").write_text("---\nlicense: mit\n---\n")

    flag = " ".join(f"{name}={name}.json" if name else "dev.json" for name in scored)
    judging = {"validation data": {"name": f"{flag}, 3 questions"}}
    update_run(tmp_path, dict.fromkeys(scored, SimpleNamespace(warnings=[], seen=(), intervals={})), judging, {})
    head = yaml.safe_load((tmp_path / "README.md").read_text().split("---\n")[1])
    results = [result for model in head.get("model-index", []) for result in model["results"]]
    assert [(each["dataset"]["name"], each["metrics"][1]["value"]) for each in results] == listed


def test_another_models_scores_in_a_runs_folder_are_marked_as_such(copy_of_sound, sound):
    job = copy_of_sound
    job.run("evaluate", output_dir=job.output, overwrite_output_dir=True).succeeded()
    assert "not of the model in this folder" in card_of(job)
    assert job.run().json == sound.result("eval_results.json")
    assert "not of the model in this folder" not in card_of(job)

"""The verdict, --folds, --add_unanswerable and comparing two models, as a user runs them."""

import csv
import json
import shlex
import shutil
import signal
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from squad_job import Callback, Config, InputError, Trainer, cli, read_examples
from squad_job.data.examples import dump_lines
from squad_job.model.rates import with_default_rate
from squad_job.training import baseline
from tests import faults, tiny
from tests.harness import ROOT, Job, assert_same_tensors

EAGER = True
TOWN = ROOT / "docs" / "town.csv"
FOLDS = {"validation_file": None, "folds": 2, "total_steps": 3, "global_batch_size": 6, "report_to": "none"}
FOLDS |= {"max_train_samples": 60, "checkpoint_frequency": 1}


def result(folder, name):
    return json.loads((folder / name).read_text())


@pytest.fixture(scope="module")
def trained(new_job):
    job = new_job(total_steps=2, report_to="none")
    return job, job.run().succeeded()


def test_a_run_scores_its_start_as_evaluate_and_compare_do(trained, tiny_model):
    job, outcome = trained
    words = job.words(model=None, run_name=None, output_dir=job.prefix / "both")
    compared = cli.dispatch(["compare", str(tiny_model), str(job.output), *words])
    found = job.result("train_results.json")["against_start"]
    assert (found["f1"], found["exact"]) == (compared["f1"], compared["exact"])
    assert found["f1"]["a"] == pytest.approx(result(job.prefix / "both" / "a", "eval_results.json")["f1"])
    assert found["f1"]["b"] == pytest.approx(outcome.json["f1"])
    for text in (outcome.stderr, *((job.output / name).read_text() for name in ("README.md", "eval_report.html"))):
        assert found["verdict"] in text
    assert f"F1 is {outcome.json['f1']:.1f} (95% interval" in outcome.stderr
    low, high = job.result("squad_job.json")["intervals"][""]["HasAns_f1"]
    assert (
        f"| `HasAns_f1` | {outcome.json['HasAns_f1']:.3g} | {low:.1f} to {high:.1f} |"
        in (job.output / "README.md").read_text()
    )
    assert found["verdict"] in job.run().stderr


def test_another_run_reuses_the_starts_scores_unless_it_answers_otherwise(trained):
    job, outcome = trained
    assert "Scoring the starting model on" in outcome.stderr
    assert "Scoring the starting" not in job.run(run_name="b", seed=1, learning_rate=1e-4).succeeded().stderr
    assert "Scoring the starting" in job.run(run_name="c", max_answer_length=2).succeeded().stderr


def test_a_short_run_on_many_questions_scores_its_start_on_a_sample(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(baseline, "_ALWAYS_AFFORDED", 20)
    config = Config(model_name_or_path=tiny_model, train_file=tiny.DEV, validation_file=tiny.TRAIN, eager=True)
    config = replace(config, fsx_prefix=tmp_path, output_dir=tmp_path / "m", max_seq_length=96, doc_stride=32)
    total = Trainer(replace(config, total_steps=1, report_to="none")).train()["total"]
    found = result(tmp_path / "m", "train_results.json")["against_start"]
    assert 20 <= found["questions"] < 30 < total
    assert f"on {found['questions']} of the {total} questions" in found["verdict"]


def test_too_few_held_out_questions_get_a_command_that_scores_them_all(new_job):
    job = new_job(validation_file=None, total_steps=1, report_to="none")
    job.flags["train_file"] = job.prefix / "few.jsonl"
    job.flags["train_file"].write_text("\n".join(dump_lines(read_examples(TOWN)[:18:3])))
    stderr = job.run(output_dir=job.prefix / "my model").succeeded().stderr
    assert "too few questions to tell" in stderr
    program, *words = shlex.split(stderr.partition("still train on them, run:")[2])
    again = new_job()
    again.words = lambda: words
    assert (program, again.run().json["total"]) == ("squad-job", 6)
    assert (job.prefix / "my model-folds" / "eval_review.csv").is_file()


@pytest.fixture(scope="module")
def folded(new_job):
    job = new_job(**FOLDS)
    return job, job.run().succeeded()


def test_the_out_of_fold_answers_are_those_of_the_folds_run_by_hand(folded, new_job):
    job, outcome = folded
    examples, by_hand = read_examples(tiny.TRAIN)[:60], {}
    for number in (1, 2):
        held, own = result(job.checkpoints / f"run-fold{number}", "eval_predictions.json"), new_job()
        for name, is_held in (("train_file", False), ("validation_file", True)):
            own.flags[name] = own.prefix / name
            own.flags[name].write_text("\n".join(dump_lines(each for each in examples if (each.id in held) == is_held)))
        own.run(total_steps=3, report_to="none").succeeded()
        by_hand |= own.result("eval_nbest_predictions.json")
    ours = job.result("eval_nbest_predictions.json")
    assert [*ours] == [each.id for each in examples]
    for n_best in (ours, by_hand):
        for candidates in n_best.values():
            candidates[0].pop("confidence", None)
    assert ours == by_hand
    assert outcome.json["total"] == job.result("calibration.json")["fitted_on"]["questions"] == 60
    assert job.result("train_results.json")["against_start"]["questions"] == 60
    assert "unseen_f1" not in outcome.json and "also in the training data" not in outcome.stderr
    assert "cross-validated in 2 folds" in (job.output / "README.md").read_text()


def test_the_model_of_a_cross_validation_is_trained_on_every_question(folded, new_job):
    plain = new_job(**FOLDS | {"folds": None, "validation_file": tiny.DEV, "max_eval_samples": 1})
    plain.run().succeeded()
    assert_same_tensors(plain.output / "model.safetensors", folded[0].output / "model.safetensors")


def test_folds_that_are_killed_and_stopped_go_on_to_the_same_answers(folded, new_job):
    job = new_job(**FOLDS)
    assert job.run(prepare=[faults.at_update(2, faults.die)]).codes == [-signal.SIGKILL]
    stop = partial(faults.touch_and_let_it_be_seen, job.checkpoints / "run.stop")
    stopped = job.run(prepare=[faults.in_export(stop)])
    assert stopped.codes == [143] and "Resuming from step 2" in stopped.stderr and "Fold 2" not in stopped.stderr
    assert job.run(prepare=[faults.at_update(1, faults.die)]).stderr.count("This run has finished") == 1
    assert job.run(prepare=[faults.at_update(0, faults.die)]).codes == [-signal.SIGKILL]  # in the last run
    assert job.run().succeeded().stderr.count("This run has finished") == 2
    for name in ("eval_nbest_predictions.json", "eval_review.csv", "calibration.json"):
        assert (job.output / name).read_bytes() == (folded[0].output / name).read_bytes()
    assert_same_tensors(job.output / "model.safetensors", folded[0].output / "model.safetensors")
    assert "Fold 1" not in job.run().succeeded().stderr


def test_folds_share_the_last_runs_limits_report_a_failure_and_restart_as_one(new_job):
    long = " ".join(["b"] * 44)
    rows = [{"question": f"a {n}?", "context": f"c {n} {long}", "answer": "c" if n else long} for n in range(120)]
    job = new_job(**FOLDS | {"max_train_samples": None, "total_steps": 2, "learning_rate": 30, "warmup_steps": 0})
    job.flags["train_file"] = job.prefix / "q.json"
    job.flags["train_file"].write_text(json.dumps(rows))
    assert "Fold 2: Training has failed" in job.run().succeeded().stderr
    assert "Fold 2: Training has failed" in (job.output / "README.md").read_text()
    folders = [job.output, *job.checkpoints.glob("run-fold?")]
    assert [result(folder, "run_config.json")["max_answer_length"] for folder in folders] == [30] * 3

    job.flags["train_file"].write_text(json.dumps([row | {"document": n // 60} for n, row in enumerate(rows)]))
    job.run().refused("the split into folds (--group_column) was", "--restart")
    assert job.run(restart=True, prepare=[faults.at_update(1, faults.die)]).codes == [-signal.SIGKILL]
    assert job.run().succeeded().stderr.count("Resuming from step 1") == 1


def test_a_recalled_fold_answers_within_the_same_limits(new_job):
    long = " ".join(["b"] * 44)
    rows = [{"question": f"a {n}?", "context": f"c {n} {long}", "answer": "c" if n else long} for n in range(120)]
    job = new_job(**FOLDS | {"max_train_samples": None, "total_steps": 1})
    job.flags["train_file"] = job.prefix / "q.json"
    job.flags["train_file"].write_text(json.dumps(rows))
    job.run().succeeded()
    undisturbed = job.result("eval_nbest_predictions.json")
    shutil.rmtree(job.output)
    assert job.run().succeeded().stderr.count("This run has finished") == 2
    assert job.result("eval_nbest_predictions.json") == undisturbed


@pytest.mark.parametrize("batch", [3, 6], ids=["the same flags", "the same global batch"])
def test_folds_that_go_on_with_fewer_ranks_keep_the_first_ones_batch(new_job, batch):
    job = new_job(**FOLDS | {"global_batch_size": None, "run_name": None, "batch_size": 3, "max_train_samples": 24})
    assert set(job.run(ranks=2, prepare=[faults.at_update(2, faults.die)]).codes) != {0}
    assert "Resuming from step" in job.run(batch_size=batch).succeeded().stderr
    records = list(job.prefix.glob("*/bert-squad/*[!t]/squad_job.json"))
    assert [json.loads(path.read_text())["global_batch"] for path in records] == [6] * 3


def test_a_restart_that_is_refused_discards_nothing(folded, new_job, tmp_path):
    job = Job(shutil.copytree(folded[0].prefix, tmp_path / "copy"))
    job.flags = folded[0].flags | {"fsx_prefix": job.prefix}
    before = sorted(job.checkpoints.glob("*.ckpt"))
    job.run(restart=True, warmup_steps=99).refused("--warmup_steps is 99")
    assert sorted(job.checkpoints.glob("*.ckpt")) == before != []
    assert job.result("squad_job.json")["finished"]


def test_a_callback_begins_each_fold_in_its_first_state(tiny_model, tmp_path):
    class Counting(Callback):
        steps = 0

        def on_step_end(self, run):
            self.steps += 1

        def on_train_end(self, run):
            ends.append(self.steps)

        def state_dict(self):
            return self.steps

        def load_state_dict(self, state):
            self.steps = state

    ends, config = [], Config(model_name_or_path=tiny_model, train_file=tiny.TRAIN, fsx_prefix=tmp_path, eager=True)
    config = replace(config, folds=2, total_steps=2, max_train_samples=12, max_seq_length=96, doc_stride=32)
    Trainer(replace(config, report_to="none"), callbacks=[Counting()]).train()
    assert ends == [2, 2, 2]


def test_two_ranks_give_the_same_out_of_fold_answers(folded, new_job):
    job = new_job(**FOLDS)
    assert job.run(ranks=2).succeeded().stderr.count("ranks 2 x batch 3") == 3
    assert job.result("eval_predictions.json") == folded[0].result("eval_predictions.json")
    assert job.result("eval_null_odds.json") == pytest.approx(folded[0].result("eval_null_odds.json"), abs=1e-4)


def test_a_corrected_sheet_trains_and_no_later_run_replaces_it(new_job):
    job = new_job(total_steps=1, report_to="none", max_eval_samples=12)
    job.run().succeeded()
    sheet = job.output / "eval_review.csv"
    rows = list(csv.DictReader(sheet.read_text("utf-8-sig").splitlines(keepends=True)))
    rows[0]["answer"] = rows[0]["context"].split()[-1]
    with sheet.open("w", newline="") as file:
        (writer := csv.DictWriter(file, rows[0])).writeheader()
        writer.writerows(rows)
    corrected = sheet.read_bytes()
    assert "12 questions make" in job.run(train_file=sheet, restart=True, validation_file=tiny.TRAIN).succeeded().stderr
    job.run("evaluate", model=job.output, output_dir=job.output, max_eval_samples=None).succeeded()
    assert "went from" not in (job.output / "README.md").read_text(), "that verdict was of other scores"
    assert sheet.read_bytes() == corrected
    assert sorted(path.name for path in job.output.glob("*.csv")) == ["eval_review-2.csv", "eval_review.csv"]


@pytest.mark.parametrize(
    "more",
    [{}, *(pytest.param(each, marks=pytest.mark.slow) for each in ({"folds": 2}, {"folds": 2, "multi_span": True}))],
)
def test_copies_allow_no_answer_and_are_scored_apart(new_job, more):
    job = new_job(validation_file=None, validation_split=0.2, add_unanswerable=1, total_steps=2, **more)
    job.flags["train_file"] = job.prefix / "answered.jsonl"
    job.flags["train_file"].write_text("\n".join(dump_lines(each for each in read_examples(TOWN) if each.answers)))
    outcome = job.run(report_to="none")
    scores = outcome.json
    assert scores["total"] == scores["HasAns_total"] == scores["unanswerable_NoAns_total"] == (100 if more else 20)
    said_none = [not answer for answer in job.result("eval_unanswerable_predictions.json").values()]
    assert scores["unanswerable_exact"] == pytest.approx(100 * sum(said_none) / len(said_none))
    assert job.result("run_config.json")["version_2_with_negative"] is True
    assert job.result("calibration.json")["fitted_on"]["questions"] == 2 * scores["total"]
    assert job.result("train_results.json")["unanswerable_against_start"]["verdict"] in outcome.stderr
    assert "never answering" not in outcome.stderr


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lora", "badam", "random head", "llama", "t5"])
def test_folds_work_with_each_method_and_kind_of_model(new_job, tmp_path, kind):
    flags = {"lora": {"lora_rank": 2}, "badam": {"badam_switch_steps": 1}}.get(kind, {})
    if kind in ("llama", "t5"):
        flags = {"max_seq_length": None, "doc_stride": None, "max_new_tokens": 3}
        model = tiny.save_generator(tmp_path / "model", kind)
    elif kind == "random head":
        tiny.torch_model("bert").bert.save_pretrained(model := tmp_path / "model")
        tiny.tokenizer().save_pretrained(model)
    else:
        model = tiny.save_model(tmp_path / "model", "bert")
    common = FOLDS | flags | {"model": model, "max_train_samples": 24}
    job, plain = (new_job(**common | own).with_berts_folders() for own in ({}, {"folds": None, "validation_split": 0}))
    assert job.run().json["total"] == 24
    plain.run(max_eval_samples=1).succeeded()
    folds = [result(job.checkpoints / f"run-fold{number}", "eval_predictions.json") for number in (1, 2)]
    assert job.result("eval_predictions.json") == folds[0] | folds[1]
    assert_same_tensors(plain.output / "model.safetensors", job.output / "model.safetensors")
    assert ("against_start" in job.result("train_results.json")) == (kind != "random head")


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ({"validation_file": tiny.DEV}, "as a further --train_file"),
        ({"train_file": ()}, "needs a --train_file"),
        ({"load_best_model_at_end": True}, "Drop --load_best_model_at_end"),
        ({"max_eval_samples": 5}, "Drop --max_eval_samples"),
    ],
)
def test_folds_refuse_what_needs_a_held_out_set(tiny_model, tmp_path, settings, fix):
    config = Config(model_name_or_path=tiny_model, fsx_prefix=tmp_path, train_file=tiny.TRAIN, folds=2)
    with pytest.raises(InputError, match=fix):
        Trainer(replace(config, **settings)).train()


def test_the_default_rate_follows_the_model_and_the_method_and_a_given_one_stays():
    def rate(model_type, hidden_size, **settings):
        model = SimpleNamespace(model_type=model_type, hidden_size=hidden_size)
        return with_default_rate(Config(**settings), model).learning_rate

    assert (
        rate("albert", 768)
        == rate("albert", 4096)
        == rate("bert", 768)
        == rate("bert", 384, learning_rate=3e-5)
        == 3e-5
    )
    assert rate("bert", 1024) < rate("bert", 768) < rate("bert", 384) < rate("bert", 384, lora_rank=8)
    assert rate("bert", 384, end_learning_rate=5e-5) > 5e-5
    with pytest.raises(InputError, match="--end_learning_rate is above this model's --learning_rate, 3e-05"):
        rate("albert", 768, end_learning_rate=5e-5)


def test_a_run_logs_its_default_rate_and_the_old_default_is_another_run(new_job):
    job = new_job(
        total_steps=2, warmup_steps=0, learning_rate=None, run_name=None, max_eval_samples=1, report_to="none"
    )
    assert "The learning rate is 0.0005, the default" in job.run().succeeded().stderr
    assert "learning_rate=3e-05" in job.run(learning_rate=3e-5).succeeded().stderr
    assert "This run has finished" in job.run(learning_rate=5e-4).succeeded().stderr

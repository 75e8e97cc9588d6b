"""Whole runs with --multi_span and --negative_ratio, on lists of goods that a tiny model can learn to pick out."""

import csv
import json
import random
import re
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from squad_job import Config, InputError, Predictor, Trainer, load_model, read_examples
from squad_job.cli import commands
from squad_job.data.order import Stream
from squad_job.data.tokens import TextEncoder
from squad_job.tasks.multi_span.windows import TagWindowing
from tests import faults, harness, tiny
from tests.inference.test_serving import browser, serving  # noqa: F401

EAGER = True
GOODS = ("seven boats", "ferry", "stone jetty", "bus", "market")
FILLER = ("the", "and", "at", "in", "of", "to", "is", "on")
QUESTION, CONTEXT = "What is listed?", "the ferry is at the stone jetty and the bus is on"
FOUND = ["bus", "ferry", "stone jetty"]


def write_lists(path, count, seed):
    """A quarter have no answer, and most windows of the others have none."""
    chance, rows = random.Random(seed), []
    for number in range(count):
        goods = chance.sample(GOODS, (0, 2, 2, 3)[number % 4])
        listing = " ".join(f"{each} {chance.choice(FILLER)}" for each in goods)
        before, after = (" ".join(chance.choices(FILLER, k=chance.randrange(5, 70))) for _ in range(2))
        rows.append(
            {"id": f"q{number}", "question": QUESTION, "context": f"{before} {listing} {after}", "answers": goods}
        )
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.fixture(scope="module")
def lists(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lists")
    train, dev = write_lists(folder / "train.jsonl", 60, 0), write_lists(folder / "dev.jsonl", 32, 1)
    return {"train_file": train, "validation_file": dev, "max_seq_length": 32, "doc_stride": 6, "report_to": "none"}


@pytest.fixture(scope="module")
def learnt(new_job, lists):
    job = new_job(**lists, multi_span=True, negative_ratio=0.5, total_steps=40, learning_rate=1e-2, eager=None)
    job.outcome = job.run(eval_steps=20, metric_for_best_model="eval_aupr", load_best_model_at_end=True).succeeded()
    return job


@pytest.fixture(scope="module")
def predictor(learnt):
    return Predictor(learnt.output, eager=True)


def train_here(job):
    """Trains in this process, which is quicker than in a new one."""
    settings = dict(job.flags)
    Trainer(Config(model_name_or_path=settings.pop("model"), **settings)).train()


def texts(answers):
    return sorted(each["answer"] for each in answers)


def test_a_run_finds_every_answer_and_its_files_agree(learnt, lists):
    results, predictions = learnt.result("eval_results.json"), learnt.result("eval_predictions.json")
    truths = {
        each.id: sorted(answer.text for answer in each.answers) for each in read_examples(lists["validation_file"])
    }
    assert {id_: sorted(own) for id_, own in predictions.items()} == truths
    assert results["span_exact_f1"] == results["exact"] == results["NoAns_exact"] == results["aupr"] == 100
    assert results["span_threshold"] == learnt.result("calibration.json")["span_threshold"]
    assert [*learnt.series("eval_span_overlap_f1")] == [*learnt.series("eval_precision_at_90_recall")] == [20, 40]
    flags = ["--multi_span", f"--span_threshold={results.pop('span_threshold')}"]
    assert (
        commands.score([str(lists["validation_file"]), str(learnt.output / "eval_nbest_predictions.json"), *flags])
        == results
    )


def test_an_epoch_has_every_answer_and_the_share_of_windows_without_one(learnt, lists):
    windows = TagWindowing(TextEncoder(tiny.tokenizer()), Config(**lists)).make(read_examples(lists["train_file"]))
    goods = tiny.tokenizer()(" ".join(GOODS), add_special_tokens=False).input_ids
    holding = sum(bool(np.isin(windows.ids_and_types(n)[0][8:], goods).any()) for n in range(len(windows)))
    epoch = int(re.search(r"of which an epoch has (\d+)", learnt.outcome.stderr)[1])
    assert epoch == int(1.5 * np.count_nonzero(windows.rows["start"])) < len(windows)
    assert holding <= np.count_nonzero(windows.rows["start"]) < epoch
    assert learnt.series("epoch")[40] == pytest.approx(40 * 6 / epoch)


def test_the_loss_is_pytorchs_cross_entropy_of_each_tokens_tags(new_job, lists):
    job = new_job(**lists, multi_span=True, negative_ratio=1, total_steps=1, dropout=0, max_eval_samples=1)
    train_here(job)
    examples, model = read_examples(lists["train_file"]), tiny.torch_model("bert", layers=1)
    windows, losses = TagWindowing(TextEncoder(tiny.tokenizer()), Config(**lists)).make(examples), []
    for index in Stream.of(windows, 42, 1).update(0, 6):
        ids, types = (torch.tensor(row).long()[None] for row in windows.ids_and_types(index))
        outputs, (position, offsets) = model(ids, token_type_ids=types), windows.context_of(index)
        spans = [range(a.start, a.start + len(a.text)) for a in examples[windows.rows["example"][index]].answers]
        inside = torch.tensor([any(start in span for span in spans) for start in offsets[:, 0]])
        begins = torch.tensor([any(start == span.start for span in spans) for start in offsets[:, 0]])
        first, second = (
            each[0, position : position + len(offsets)] for each in (outputs.start_logits, outputs.end_logits)
        )
        entropy = torch.nn.BCEWithLogitsLoss(reduction="sum")
        losses.append((entropy(second, inside.float()) + entropy(first[inside], begins[inside].float())) / len(offsets))
    assert job.series("train_loss")[1] == pytest.approx(torch.stack(losses).mean().item(), abs=1e-5)


def test_a_new_head_starts_out_expecting_few_answers(new_job, lists, tmp_path):
    tiny.torch_model("bert", layers=1).bert.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    job = new_job(**lists, model=tmp_path, multi_span=True, total_steps=1, learning_rate=0, max_eval_samples=1)
    train_here(job)
    assert torch.sigmoid(load_file(job.output / "model.safetensors")["qa_outputs.bias"])[1] < 0.05


def test_predictor_gives_a_list_that_may_be_empty(predictor):
    found, nothing = predictor(QUESTION, [CONTEXT, "the and at in of"])
    assert (texts(found), nothing) == (FOUND, [])
    assert all(CONTEXT[each["start"] : each["end"]] == each["answer"] and each["confidence"] > 0.5 for each in found)
    assert [each["score"] for each in found] == sorted((each["score"] for each in found), reverse=True)
    assert predictor(QUESTION, CONTEXT, top_k=1) == [pytest.approx(found[0], abs=1e-5)]
    assert predictor(QUESTION, CONTEXT, span_threshold=1) == predictor(QUESTION, CONTEXT, min_confidence=1) == []
    assert len(predictor(QUESTION, "the and at in of", handle_impossible_answer=False)) == 1
    across = predictor.across_documents(QUESTION, {"a": "the bus is on", "b": "the and", "c": "at the bus to ferry of"})
    assert sorted((each["document"], each["answer"]) for each in across) == [("a", "bus"), ("c", "bus"), ("c", "ferry")]


def test_the_cards_code_finds_them_with_pytorch_alone(learnt, monkeypatch, capsys):
    code = re.findall(r"```python\n(.*?)```", (learnt.output / "README.md").read_text(), re.DOTALL)[1]
    monkeypatch.chdir(learnt.output)
    exec(re.sub(r"question, context = .*", f"question, context = {QUESTION, CONTEXT}", code), {})
    assert capsys.readouterr().out == "['ferry', 'stone jetty', 'bus']\n"


def test_a_folder_and_a_list_of_questions_become_a_table_whose_cells_stay_text(learnt, job, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "a.txt").write_text(CONTEXT)
    (tmp_path / "folder" / "b.txt").write_text("the and at in of")
    (tmp_path / "questions.txt").write_bytes(f"\ufeff{QUESTION}\r\n\r\n={QUESTION} \r\n{QUESTION}".encode())
    job.flags = {"model": learnt.output, "eager": True, "question_file": tmp_path / "questions.txt"}
    printed = job.run("predict", context_file=tmp_path / "folder", output_dir=tmp_path / "out").json
    with Path(printed["table"]).open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert {row["question"] for row in rows} == {QUESTION, f"'={QUESTION}"}
    asked = [(row["document"][-5:], row["answer"]) for row in rows if row["question"] == QUESTION]
    assert sorted(asked) == [*(("a.txt", text) for text in FOUND), ("b.txt", "")]


def test_evaluate_keeps_the_models_threshold_and_the_report_shows_missed_and_spurious_spans(learnt, job, tmp_path):
    row = {"question": QUESTION, "context": CONTEXT + " <i>", "answers": ["ferry", "stone jetty", "is on"]}
    (tmp_path / "other.jsonl").write_text(json.dumps(row))
    job.flags = {"model": learnt.output, "eager": True, "validation_file": tmp_path / "other.jsonl"}
    scores = job.run("evaluate", output_dir=job.output).json
    assert scores["span_threshold"] == learnt.result("calibration.json")["span_threshold"]
    assert scores["span_exact_precision"] == scores["span_exact_recall"] == pytest.approx(200 / 3)
    report = (job.output / "eval_report.html").read_text()
    assert re.search("Missed</mark> <bdi>is on</bdi></p>.*Spurious</mark> <bdi>bus</bdi>", report, re.DOTALL)
    assert "&lt;i&gt;" in report


def test_a_run_without_the_flag_is_told_of_it_and_compared_as_sets(learnt, new_job, lists):
    job = new_job(**lists, total_steps=2)
    assert "45 of the 45 that are answered have several answers" in job.run().succeeded().stderr
    assert "pass --multi_span" not in learnt.outcome.stderr
    as_sets = commands.score([str(lists["validation_file"]), str(job.output / "eval_predictions.json"), "--multi_span"])
    compared = commands.compare([str(job.output), str(learnt.output)])
    for name in ("exact", "f1", "span_exact_f1", "span_overlap_f1"):
        assert (compared[name]["a"], compared[name]["b"]) == pytest.approx((as_sets[name], 100))
        assert 0 < compared[name]["low"] < compared[name]["difference"] < compared[name]["high"]
    assert compared["settings"]["multi_span"] == {"a": None, "b": True}
    with pytest.raises(InputError, match="was not trained with --multi_span"):
        Predictor(job.output, multi_span=True)


def test_what_cannot_work_is_refused(learnt, tiny_model, lists, tmp_path):
    generator = tiny.save_generator(tmp_path / "gpt2", "gpt2")
    on = {"model_name_or_path": tiny_model, "multi_span": True}
    cases = {
        "--multi_span is for the extractive task": on | {"model_name_or_path": generator},
        "--teacher .* cannot go with --multi_span": {"model_name_or_path": learnt.output, "teacher": tiny_model},
        "--ensemble .* cannot go with --multi_span": on | {"ensemble": tiny_model},
        "was trained with --multi_span, but --teacher": {"model_name_or_path": tiny_model, "teacher": learnt.output},
        "use --span_threshold": on | {"null_score_diff_threshold": 1},
        "does nothing without --multi_span": on | {"multi_span": None, "span_threshold": 0.5},
        "only a run with --multi_span has": on | {"multi_span": None, "metric_for_best_model": "eval_aupr"},
    }
    for message, settings in cases.items():
        with pytest.raises(InputError, match=message):
            Trainer(Config(**lists | settings, fsx_prefix=tmp_path)).train()
    with pytest.raises(InputError, match="compute_loss"):
        Trainer(Config(**lists | on, fsx_prefix=tmp_path), compute_loss=lambda *_: 0).train()
    with pytest.raises(InputError, match="answers no other way"):
        Predictor(learnt.output, multi_span=False)


@pytest.mark.slow
def test_ranks_layouts_and_a_resume_keep_the_run(new_job, lists):
    flags = lists | {
        "multi_span": True,
        "negative_ratio": 0.5,
        "max_train_samples": 8,
        "total_steps": 10,
        "eager": None,
    }
    whole, stopped, packed = (new_job(**flags, save_steps=3) for _ in range(3))
    whole.run().succeeded()
    packed.run(batching="packed").succeeded()
    assert set(
        stopped.run(ranks=2, batch_size=3, prepare=[faults.at_update(5, faults.send(signal.SIGTERM))]).codes
    ) == {143}
    assert "Resuming" in stopped.run(ranks=3, batch_size=2).succeeded().stderr
    assert max(whole.series("epoch").values()) > 2
    for other in (stopped, packed):
        assert other.series("train_loss") == pytest.approx(whole.series("train_loss"), abs=1e-4)
        assert other.result("eval_predictions.json") == whole.result("eval_predictions.json")


@pytest.mark.slow
@pytest.mark.parametrize("method", [{"lora_rank": 2}, {"badam_switch_steps": 4}, {"batching": "padded"}], ids=str)
def test_it_learns_with_each_method(new_job, lists, method, tmp_path):
    model = tiny.save_model(tmp_path, "bert")
    job = new_job(**lists | method, model=model, multi_span=True, total_steps=24, learning_rate=1e-2, eager=None)
    assert "span_overlap_f1" in job.run().json
    assert job.series("train_loss")[24] < 0.7 * job.series("train_loss")[1]


@pytest.mark.slow
def test_the_mark_follows_the_weights_into_python_and_out_of_it(learnt, lists, tmp_path):
    model, tokenizer = load_model(learnt.output)
    config = Config(**lists, fsx_prefix=tmp_path, total_steps=1, precision="fp32", eager=True)
    (summary,) = Trainer(config, model=model, tokenizer=tokenizer).predict([{"question": QUESTION, "context": CONTEXT}])
    assert texts(summary["answers"]) == FOUND
    back = Trainer(Config(**vars(config) | {"model_name_or_path": learnt.output, "multi_span": False}))
    assert "aupr" not in back.train()
    back.save_model(tmp_path / "single")
    assert isinstance(Predictor(tmp_path / "single", eager=True)(QUESTION, CONTEXT), dict)


@pytest.mark.slow
def test_the_export_is_served_and_the_page_marks_every_answer(learnt, predictor, job, browser):  # noqa: F811
    job.flags = {"model": learnt.output, "output_dir": job.output, "eager": True}
    job.run("export").succeeded()
    with serving("--model", job.output, "--port", 0) as server:
        status, reply = server.ask({"inputs": {"question": QUESTION, "context": CONTEXT}})
        assert (status, reply) == (200, [pytest.approx(each, abs=1e-4) for each in predictor(QUESTION, CONTEXT)])
        browser.get(server.url)
        browser.find_element("id", "context").send_keys(CONTEXT)
        browser.find_element("id", "question").send_keys(QUESTION + "\n")
        harness.wait_until(lambda: browser.find_elements("tag name", "mark"), 60)
        assert [each.text for each in browser.find_elements("tag name", "mark")] == ["ferry", "stone jetty", "bus"]
        assert browser.find_element("id", "passage").text == CONTEXT


@pytest.mark.slow
def test_a_search_is_judged_by_a_score_of_sets(new_job, lists, tmp_path):
    (tmp_path / "space.yaml").write_text("negative_ratio: [0.5, 1]\nlearning_rate: [0.01]")
    job = new_job(**lists, multi_span=True, learning_rate=None, run_name=None, output_dir=tmp_path / "out")
    outcome = job.run("search", space=tmp_path / "space.yaml", n_trials=2, metric="eval_span_overlap_f1").succeeded()
    assert "eval_span_overlap_f1" in outcome.stdout
    best = json.loads((tmp_path / "out" / "best_config.json").read_text())
    assert best["multi_span"] is True and best["negative_ratio"] in (0.5, 1)

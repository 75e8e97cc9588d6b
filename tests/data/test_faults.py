"""Small model-written files in the shapes that other people's have. `faults/expected.json` has the right readings."""

import json
import logging
import re

import pytest

from squad_job import cli
from tests.harness import ROOT

FAULTS = ROOT / "tests/data/faults"
EXPECTED = json.loads((FAULTS / "expected.json").read_text("utf-8"))


@pytest.fixture(autouse=True)
def _whole_log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("squad_job"), "propagate", True)
    caplog.set_level(logging.INFO, "squad_job")


def command(*words):
    return cli.dispatch(list(map(str, words)))


@pytest.mark.parametrize("name", [name for name in EXPECTED if "answers" in EXPECTED[name]])
def test_the_answers_are_read_rightly(name, capsys, caplog):
    expected = EXPECTED[name]
    command("inspect", "--dump", FAULTS / name, *expected.get("flags", []))
    assert [json.loads(line)["answers"] for line in capsys.readouterr().out.splitlines()] == expected["answers"]
    assert not re.search(expected.get("stderr_lacks", "Traceback"), caplog.text)


@pytest.mark.parametrize("name", [name for name in EXPECTED if "score" in EXPECTED[name]])
def test_the_predictions_score_rightly(name, caplog):
    expected = EXPECTED[name]
    scores = command("score", FAULTS / name, FAULTS / expected["predictions"], *expected.get("score_flags", []))
    assert {key: scores[key] for key in expected["score"]} == pytest.approx(expected["score"])
    assert not re.search(expected.get("stderr_lacks", "Traceback"), caplog.text)


@pytest.mark.parametrize(
    ("name", "unit"),
    [
        ("crlf-counted-once.json", "characters, with CRLF as one"),
        ("utf8-byte-offsets.json", "UTF-8 bytes"),
        ("labelstudio-emoji.csv", "UTF-16 units"),
    ],
)
def test_another_unit_is_named_and_is_no_repair(name, unit, caplog):
    assert command("inspect", "--strict", FAULTS / name)["repaired"] == 0
    assert f"its offsets count {unit}, which" in caplog.text


@pytest.mark.parametrize("marker", ["CANNOTANSWER", "No Answer Present."])
def test_the_files_marker_means_no_answer_in_a_prediction_too(tmp_path, marker):
    (tmp_path / "q.csv").write_text(f"question,context,answer\nWho?,We do,We\nWhy?,We do,{marker}\n")
    (tmp_path / "p.json").write_text(json.dumps({"1": "We", "2": marker}))
    scores = command("score", tmp_path / "q.csv", tmp_path / "p.json")
    assert (scores["exact"], scores["NoAns_total"]) == (100, 1)


def test_the_encoding_flag_reads_the_questions_and_predictions_are_detected(tmp_path):
    (tmp_path / "q.csv").write_text(
        "question,context,answer\nHow warm?,It is 20°C at the café,20°C at the café\n", "cp850"
    )
    (tmp_path / "p.json").write_text('{"1": "20°C at the café"}', "utf-16")
    files = (tmp_path / "q.csv", tmp_path / "p.json")
    assert command("score", *files, "--encoding", "cp850")["exact"] == 100


IN_1_1 = json.loads((FAULTS / "in-1.1/expected.json").read_text("utf-8"))


def run_as_listed(name):
    return cli.dispatch([word.replace("{}", str(FAULTS / "in-1.1" / name)) for word in IN_1_1[name]["command"].split()])


@pytest.mark.parametrize("name", [name for name in IN_1_1 if IN_1_1[name]["command"].startswith("inspect")])
def test_a_layout_that_1_1_misread_is_read_rightly(name, capsys):
    run_as_listed(name)
    dumped = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    for got, right in zip(dumped, IN_1_1[name]["right"], strict=True):
        assert got["question"] == right["question"]
        assert got["answers"]["text"] == [answer["text"] for answer in right["answers"]]
        if "context" in right:
            assert got["context"] == right["context"]
            assert got["answers"]["answer_start"] == [answer["answer_start"] for answer in right["answers"]]
        else:
            assert all(sentence in got["context"] for sentence in right["context_contains"])
            assert got["context"].startswith(got["answers"]["text"][0], got["answers"]["answer_start"][0])


@pytest.mark.parametrize("name", [name for name in IN_1_1 if IN_1_1[name]["command"].startswith("score")])
def test_a_file_that_1_1_misscored_scores_rightly(name):
    scores, right = run_as_listed(name), IN_1_1[name]["right"]
    assert (scores["exact"], scores["f1"]) == pytest.approx((right["exact"], right["f1"]))

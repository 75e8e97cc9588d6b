"""Small model-written files in the shapes that other people's have. `faults/expected.json` has the right readings."""

import json
import re

import pytest

from tests.harness import ROOT, python

FAULTS = ROOT / "tests/data/faults"
EXPECTED = json.loads((FAULTS / "expected.json").read_text("utf-8"))


@pytest.mark.parametrize("name", [name for name in EXPECTED if "answers" in EXPECTED[name]])
def test_the_answers_are_read_rightly(name):
    expected = EXPECTED[name]
    outcome = python("-m", "squad_job", "inspect", "--dump", FAULTS / name, *expected.get("flags", [])).succeeded()
    assert [json.loads(line)["answers"] for line in outcome.stdout.splitlines()] == expected["answers"]
    assert not re.search(expected.get("stderr_lacks", "Traceback"), outcome.stderr)


@pytest.mark.parametrize("name", [name for name in EXPECTED if "score" in EXPECTED[name]])
def test_the_predictions_score_rightly(name):
    expected = EXPECTED[name]
    files = (FAULTS / name, FAULTS / expected["predictions"])
    outcome = python("-m", "squad_job", "score", *files, *expected.get("score_flags", [])).succeeded()
    assert {key: outcome.json[key] for key in expected["score"]} == pytest.approx(expected["score"])
    assert not re.search(expected.get("stderr_lacks", "Traceback"), outcome.stderr)


@pytest.mark.parametrize(
    ("name", "unit"),
    [
        ("crlf-counted-once.json", "characters, with CRLF as one"),
        ("utf8-byte-offsets.json", "UTF-8 bytes"),
        ("labelstudio-emoji.csv", "UTF-16 units"),
    ],
)
def test_another_unit_is_named_and_is_no_repair(name, unit):
    outcome = python("-m", "squad_job", "inspect", "--strict", FAULTS / name).succeeded()
    assert f"its offsets count {unit}, which" in outcome.stderr
    assert outcome.json["repaired"] == 0


@pytest.mark.parametrize("marker", ["CANNOTANSWER", "No Answer Present."])
def test_the_files_marker_means_no_answer_in_a_prediction_too(tmp_path, marker):
    (tmp_path / "q.csv").write_text(f"question,context,answer\nWho?,We do,We\nWhy?,We do,{marker}\n")
    (tmp_path / "p.json").write_text(json.dumps({"1": "We", "2": marker}))
    scores = python("-m", "squad_job", "score", tmp_path / "q.csv", tmp_path / "p.json").json
    assert (scores["exact"], scores["NoAns_total"]) == (100, 1)


def test_the_encoding_flag_reads_the_questions_and_predictions_are_detected(tmp_path):
    (tmp_path / "q.csv").write_text(
        "question,context,answer\nHow warm?,It is 20°C at the café,20°C at the café\n", "cp850"
    )
    (tmp_path / "p.json").write_text('{"1": "20°C at the café"}', "utf-16")
    files = (tmp_path / "q.csv", tmp_path / "p.json")
    assert python("-m", "squad_job", "score", *files, "--encoding", "cp850").json["exact"] == 100

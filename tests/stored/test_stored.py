"""What a release has stored opens in every later one. If one of these fails, write a migration: keep the files."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.numpy import load_file
from transformers import AutoTokenizer

from tests.harness import Job, without_timings
from tests.methods import oracle
from tests.test_released import keys_in

RELEASES = {"1.0.0": "3fdcc01962ba72f62e72fffc52b184a76cf911e88d44c33559162799eb0c91e0"}
FERRY = {"question": "when does the ferry leave", "context": "the ferry leaves the north pier at seven"}


def folder_of(release):
    return Path(__file__).with_name(f"release-{release}")


def read(path):
    return json.loads(path.read_text())


def logs_in(folder):
    lines = [without_timings(json.loads(line)) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return {(line["step"], tag): value for line in lines for tag, value in line.items()}


@pytest.fixture(params=RELEASES)
def stored(request):
    return folder_of(request.param)


@pytest.fixture
def moved(stored, tmp_path):
    """A job that works in a copy of the stored folder, and has no flags of its own."""
    job = Job(shutil.copytree(stored, tmp_path / "moved"))
    job.flags = {}
    return job


@pytest.mark.parametrize(("release", "sha256"), RELEASES.items(), ids=list(RELEASES))
def test_the_stored_files_have_not_been_touched(release, sha256):
    folder, digest = folder_of(release), hashlib.sha256()
    for name in sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()):
        digest.update(name.encode() + (folder / name).read_bytes())
    assert digest.hexdigest() == sha256


@pytest.mark.parametrize("run", ["full", "adapter", "block", "writer"])
def test_a_checkpoint_resumes_and_ends_as_its_own_release_did(stored, moved, run):
    for folder in ("exports", "logs"):
        shutil.rmtree(moved.prefix / folder / run)
    assert (
        "Resuming from step 3" in moved.run(config=f"checkpoints/{run}-step3.ckpt/run_config.json").succeeded().stderr
    )

    now, then = (load_file(root / "exports" / run / "model.safetensors") for root in (moved.prefix, stored))
    assert now.keys() == then.keys()
    assert max(np.abs(now[name] - then[name]).max() for name in then) < 1e-4
    now, then = (logs_in(root / "logs" / run) for root in (moved.prefix, stored))
    assert {key: now[key] for key in then} == pytest.approx(then, abs=1e-4)


def test_a_finished_run_is_recalled(stored, moved):
    outcome = moved.run(config="exports/full/run_config.json")
    assert "This run has finished" in outcome.stderr
    assert outcome.json == read(stored / "exports/full/eval_results.json")


@pytest.mark.parametrize("run", ["full", "writer"])
def test_an_export_gives_its_answers_again(stored, moved, run):
    moved.run("evaluate", model=f"exports/{run}", validation_file="questions.csv", output_dir="now").succeeded()
    now, then = (
        read(folder / "eval_nbest_predictions.json") for folder in (moved.prefix / "now", stored / "exports" / run)
    )
    assert {id_: own[0]["text"] for id_, own in now.items()} == {id_: own[0]["text"] for id_, own in then.items()}
    assert [own[0]["probability"] for own in now.values()] == pytest.approx(
        [own[0]["probability"] for own in then.values()], rel=1e-3
    )


def test_peft_opens_the_adapter_and_agrees_with_our_merged_model(stored, moved):
    moved.run("predict", model="exports/adapter", input="questions.csv", output_dir="now").succeeded()
    best = next(each for each in read(moved.prefix / "now/predict_nbest_predictions.json")["1"] if each["text"])
    inputs = AutoTokenizer.from_pretrained(stored / "base")(*FERRY.values(), return_tensors="pt")
    adapted = PeftModel.from_pretrained(oracle.load(stored / "base"), stored / "exports/adapter/adapter").base_model
    with torch.no_grad():
        logit = adapted(**inputs).start_logits[0, inputs.char_to_token(best["start"], sequence_index=1)]
    assert best["start_logit"] == pytest.approx(logit.item(), abs=1e-4)


def test_saved_logits_stand_in_for_their_models(stored, moved):
    fit = read(stored / "ensemble/ensemble.json")
    logits = [next((stored / "ensemble/logits").glob(f"{Path(member).name}-*")) for member in fit["members"]]
    shutil.rmtree(moved.prefix / "exports")
    flags = {"ensemble": logits, "ensemble_weights": fit["weights"], "validation_file": "questions.csv"}
    assert moved.run("evaluate", **flags).json == pytest.approx(read(stored / "ensemble/eval_results.json"))


def test_a_fitted_ensemble_finds_the_members_that_moved_with_it(stored, moved):
    then = read(stored / "ensemble/eval_nbest_predictions.json")["1"][0]
    now = moved.run("predict", ensemble="ensemble", **FERRY).json
    assert (now["answer"], now["score"]) == (then["text"], pytest.approx(then["probability"], abs=1e-4))


def test_a_study_goes_on_with_a_further_trial(stored, moved):
    settings = read(stored / "study/best_config.json")
    del settings["weight_decay"]
    settings |= {"train_file": "./questions.csv", "model_name_or_path": moved.prefix / "base"}
    table = moved.run("search", space="space.yaml", n_trials=2, output_dir="study", **settings).succeeded().stdout
    assert len(table.splitlines()) == 3
    assert read(moved.prefix / "study/trials/0/trial.json") == read(stored / "study/trials/0/trial.json")
    assert read(moved.prefix / "study/trials/1/trial.json")["state"] in ("finished", "pruned")


def test_a_later_format_is_refused_and_left_alone(moved):
    record = moved.prefix / "exports/full/squad_job.json"
    record.write_text(later := json.dumps(read(record) | {"format_version": 99}))
    moved.run(config="exports/full/run_config.json").refused("format version 99", "Upgrade")
    assert record.read_text() == later


def test_written_answers_and_ensembles_keep_their_output_keys(stored, moved):
    common = {"validation_file": "questions.csv", "eager": True}
    moved.run("evaluate", model="exports/writer", output_dir="written", **common).succeeded()
    members = ["exports/full", "exports/adapter"]
    moved.run("evaluate", ensemble=members, fit_ensemble="questions.csv", output_dir="mixed", **common).succeeded()
    for now, then, name in [
        ("written", "exports/writer", "eval_results.json"),
        ("written", "exports/writer", "generated_predictions.jsonl"),
        ("mixed", "ensemble", "ensemble.json"),
    ]:
        assert keys_in(moved.prefix / now / name) >= keys_in(stored / then / name)

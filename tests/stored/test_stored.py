"""What a release has stored opens in every later one. If one of these fails, write a migration: keep the files."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import optuna
import pytest
import torch
from peft import PeftModel
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from squad_job import Predictor, __version__, cli, read_examples
from squad_job.runs.sheets import place_sheet
from squad_job.runtime.files import read_json
from tests import faults
from tests.harness import Job, assert_same_tensors, forking, without_timings
from tests.methods import oracle
from tests.test_released import keys_in

RELEASES = {
    "1.0.0": "3fdcc01962ba72f62e72fffc52b184a76cf911e88d44c33559162799eb0c91e0",
    "1.1.0": "dcf5b165c5d14fbed04bf50b9863b74bd6a394d52c0f293cdcbfae855ff46229",
    "2.0.0": "b8df458478b34a4eafa55d40f6a0ba22d198ab00b0af5fb973ab457e74a33519",
}
FERRY = {"question": "when does the ferry leave", "context": "the ferry leaves the north pier at seven"}


def folder_of(release):
    return Path(__file__).with_name(f"release-{release}")


def logs_in(folder):
    lines = [without_timings(json.loads(line)) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return {(line["step"], tag): value for line in lines for tag, value in line.items()}


def releases_with(path, names=None):
    """Runs a test for each release that has stored `path`, and for each of the `names` that fill its braces."""
    found = [
        (each, name) for each in RELEASES for name in names or [""] if (folder_of(each) / path.format(name)).exists()
    ]
    assert {name for _, name in found} == set(names or [""])
    if names:
        return pytest.mark.parametrize(("stored", "run"), found, indirect=["stored"])
    return pytest.mark.parametrize("stored", [each for each, _ in found], indirect=True)


def calibrated_in(stored):
    """Names the run that a release has exported to ONNX. Since 2.0.0, only new questions give a calibration."""
    return "exports/folds" if (stored / "exports/folds").exists() else "exports/full"


def settings_of_the_study(stored):
    settings = read_json(stored / "study/best_config.json")
    del settings["weight_decay"]
    return settings | {"space": "space.yaml"}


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


def test_this_release_has_stored_its_files():
    assert __version__ in RELEASES


@releases_with("exports/{}", ["full", "adapter", "block", "writer", "tags", "decoder-adapter", "elastic", "folds"])
def test_a_checkpoint_resumes_and_ends_as_its_own_release_did(stored, moved, run):
    for folder in ("exports", "logs"):
        shutil.rmtree(moved.prefix / folder / run)
    outcome = moved.run(config=f"checkpoints/{run}-step3.ckpt/run_config.json").succeeded()
    assert "Resuming from step 3" in outcome.stderr
    now, then = (load_file(root / "exports" / run / "model.safetensors") for root in (moved.prefix, stored))
    assert now.keys() == then.keys()
    assert max(np.abs(now[name] - then[name]).max() for name in then) < 1e-4
    now, then = (logs_in(root / "logs" / run) for root in (moved.prefix, stored))
    if (
        run == "tags" and stored.name < "release-2"
    ):  # Its release scored at a threshold that it fitted on the training data.
        then = {key: value for key, value in then.items() if not key[1].startswith("eval_")}
    assert {key: now[key] for key in then} == pytest.approx(then, abs=1e-4)
    results = read_json(moved.prefix / "exports" / run / "train_results.json")
    assert results["ranks_left"] == (run == "elastic")
    assert outcome.stderr.count("This run has finished") == 2 * (run == "folds")


@pytest.mark.slow
def test_a_model_and_its_new_export_keep_the_best_threshold(stored, moved):
    moved.run("export", model=(run := calibrated_in(stored)), output_dir="new").succeeded()
    best = read_json(stored / run / "eval_results.json")["best_f1_thresh"]
    for model in (run, "new"):
        flags = {"validation_file": "questions.csv", "null_score_diff_threshold": "best", "output_dir": "scores"}
        moved.run("evaluate", model=model, **flags).succeeded()
        assert read_json(moved.prefix / "scores/eval_marks.json")["settings"]["null_score_diff_threshold"] == best


@releases_with("exports/full")
def test_a_new_run_in_an_earlier_ones_folder_has_todays_defaults(stored, moved):
    shutil.rmtree(moved.prefix / "checkpoints")
    moved.run(config="exports/full/run_config.json", learning_rate=0.02, overwrite_output_dir=True).succeeded()
    assert read_json(moved.prefix / "exports/full/run_config.json")["align_to_words"] is True


@releases_with("checkpoints/decoder-block-step3.ckpt/block.safetensors")
def test_a_narrow_models_present_layer_resumes_in_float32(stored, moved):
    """At a rate too low to move a weight, the next checkpoint must hold the stored values, and not their rounding."""
    checkpoint = "checkpoints/decoder-block-step{}.ckpt"
    shutil.rmtree(moved.prefix / "exports/decoder-block")
    settings = moved.prefix / checkpoint.format(3) / "run_config.json"
    moved.run(config=settings, checkpoint_frequency=1, prepare=[faults.learn_nothing]).succeeded()
    assert_same_tensors(*(moved.prefix / checkpoint.format(step) / "block.safetensors" for step in (3, 4)))


def test_a_finished_run_is_recalled(stored, moved):
    outcome = moved.run(config="exports/full/run_config.json")
    assert "This run has finished" in outcome.stderr
    assert outcome.json == read_json(stored / "exports/full/eval_results.json")


@releases_with("exports/{}", ["full", "writer", "tags", "decoder-adapter"])
def test_an_export_gives_its_answers_again(stored, moved, run):
    moved.run("evaluate", model=f"exports/{run}", validation_file="questions.csv", output_dir="now").succeeded()
    now, then = (
        read_json(folder / "eval_nbest_predictions.json") for folder in (moved.prefix / "now", stored / "exports" / run)
    )
    assert {id_: own[0]["text"] for id_, own in now.items()} == {id_: own[0]["text"] for id_, own in then.items()}
    assert [own[0]["probability"] for own in now.values()] == pytest.approx(
        [own[0]["probability"] for own in then.values()], rel=1e-3
    )


def test_peft_opens_the_adapter_and_agrees_with_our_merged_model(stored, moved):
    moved.run("predict", model="exports/adapter", input="questions.csv", output_dir="now").succeeded()
    best = next(each for each in read_json(moved.prefix / "now/predict_nbest_predictions.json")["1"] if each["text"])
    inputs = AutoTokenizer.from_pretrained(stored / "base")(*FERRY.values(), return_tensors="pt")
    adapted = PeftModel.from_pretrained(oracle.load(stored / "base"), stored / "exports/adapter/adapter").base_model
    with torch.no_grad():
        logit = adapted(**inputs).start_logits[0, inputs.char_to_token(best["start"], sequence_index=1)]
    assert best["start_logit"] == pytest.approx(logit.item(), abs=1e-4)


@releases_with("exports/decoder-adapter")
def test_peft_opens_a_decoders_adapter_and_agrees_with_our_merged_model(stored):
    base, merged = map(
        AutoModelForCausalLM.from_pretrained, (stored / "base-decoder", stored / "exports/decoder-adapter")
    )
    adapted = PeftModel.from_pretrained(base, stored / "exports/decoder-adapter/adapter")
    with torch.no_grad():
        torch.testing.assert_close(*(model(torch.arange(9)[None]).logits for model in (adapted, merged)))


@releases_with("{}/calibration.json", ["exports/full", "exports/tags", "exports/folds", "onnx"])
def test_a_model_gives_its_answers_with_their_confidence_again(stored, run):
    folder = stored / (calibrated_in(stored) if run == "onnx" else run)
    then = read_json(folder / "eval_nbest_predictions.json")["1"][0]
    if folder.name == "folds":  # Its eval_* files have the folds' answers.
        then = read_json(stored / "answers/predict_nbest_predictions.json")["1"][0]
    threshold = 0.1 if run == "exports/tags" else None  # No answer reaches the default of one that has no fit.
    (now,) = Predictor(stored / run, eager=True)([FERRY], top_k=2, span_threshold=threshold)[0][:1]
    assert (now["answer"], now["confidence"]) == (then["text"], pytest.approx(then["confidence"], abs=1e-3))


@releases_with("exports/tags/eval_marks.json")
def test_runs_are_compared_from_their_marks_alone(stored, moved):
    (moved.prefix / "questions.csv").unlink()
    for pair in (("full", "adapter"), ("tags", "tags")):
        compared = cli.dispatch(["compare", *(str(moved.prefix / "exports" / run) for run in pair)])
        scores = [read_json(stored / "exports" / run / "eval_results.json")["f1"] for run in pair]
        assert [compared["f1"][side] for side in "ab"] == pytest.approx(scores, abs=1e-3)


@releases_with("{}", ["draft/draft.csv", "exports/folds/eval_review.csv"])
def test_a_sheet_reads_back_as_labels_and_is_replaced_only_if_it_is_unedited(stored, moved, run):
    sheet, new = moved.prefix / run, moved.prefix / Path(run).name
    assert sum(each.is_model_labelled for each in read_examples(sheet)) == (1 if "draft" in run else 5)
    for edit, expected in ((b"\n", f"{sheet.stem}-2.csv"), (b"", sheet.name)):
        sheet.write_bytes((stored / run).read_bytes() + edit)
        new.write_text(f"for {expected}")
        assert place_sheet(new, sheet.parent, ()).name == expected


@releases_with("exports/folds/eval_marks.json")
def test_marks_keep_which_questions_are_model_labelled(stored):
    folder = str(stored / "exports/folds")
    assert cli.dispatch(["compare", folder, folder])["model_labelled"] == 5


def test_saved_logits_stand_in_for_their_models(stored, moved):
    fit = read_json(stored / "ensemble/ensemble.json")
    logits = [next((stored / "ensemble/logits").glob(f"{Path(member).name}-*")) for member in fit["members"]]
    shutil.rmtree(moved.prefix / "exports")
    flags = {"ensemble": logits, "ensemble_weights": fit["weights"], "validation_file": "questions.csv"}
    assert moved.run("evaluate", **flags).json == pytest.approx(read_json(stored / "ensemble/eval_results.json"))


def test_a_fitted_ensemble_finds_the_members_that_moved_with_it(stored, moved):
    then = read_json(stored / "ensemble/eval_nbest_predictions.json")["1"][0]
    now = moved.run("predict", ensemble="ensemble", **FERRY).json
    assert (now["answer"], now["score"]) == (then["text"], pytest.approx(then["probability"], abs=1e-4))


def test_a_study_goes_on_with_a_further_trial(stored, moved):
    moved.environment = forking()
    assert_a_further_trial_runs(stored, moved, "study")


@pytest.mark.slow
@releases_with("ray-study")
def test_a_study_with_ray_goes_on_too(stored, moved):
    assert_a_further_trial_runs(stored, moved, "ray-study")


def assert_a_further_trial_runs(stored, moved, run):
    settings = settings_of_the_study(stored) | {"backend": read_json(stored / run / "search.json")["backend"]}
    settings |= {"train_file": "./questions.csv", "model_name_or_path": moved.prefix / "base"}
    table = moved.run("search", n_trials=2, output_dir=run, **settings).succeeded().stdout
    assert len(table.splitlines()) == 3
    assert read_json(moved.prefix / run / "trials/0/trial.json") == read_json(stored / run / "trials/0/trial.json")
    assert read_json(moved.prefix / run / "trials/1/trial.json")["state"] in ("finished", "pruned")


@pytest.mark.parametrize("stored", [__version__], indirect=True)
def test_a_new_study_is_laid_out_as_every_release_has_had_it(stored, moved):
    moved.environment = forking()
    moved.run("search", n_trials=1, output_dir="new", **settings_of_the_study(stored)).succeeded()
    new = moved.prefix / "new"
    for old in (folder_of(release) / "study" for release in RELEASES):
        lacking = {path.name for path in old.rglob("*") if not (new / path.relative_to(old)).exists()}
        assert lacking <= {"calibration.json"}  # Its five questions are its training data.
        for name in ("search.json", "best_config.json", "trials/0/trial.json"):
            assert keys_in(new / name) >= keys_in(old / name)
    trial = read_json(new / "trials/0/trial.json")
    assert [report[:2] for report in trial["reports"]] == [[2, 33], [3, 50], [4, 66], [5, 83]]
    best = optuna.load_study(study_name="squad_job", storage=f"sqlite:///{new}/study.db").best_trial
    assert (best.params, best.value) == (trial["params"], trial["value"])
    assert best.intermediate_values == {percent: value for _, percent, value in trial["reports"]}


def test_a_later_format_is_refused_and_left_alone(moved):
    record = moved.prefix / "exports/full/squad_job.json"
    record.write_text(later := json.dumps(read_json(record) | {"format_version": 99}))
    moved.run(config="exports/full/run_config.json").refused("format version 99", "Upgrade")
    assert record.read_text() == later


def test_written_answers_and_ensembles_keep_their_output_keys(stored, moved):
    common = {"validation_file": "questions.csv", "eager": True}
    moved.run("evaluate", model="exports/writer", output_dir="written", **common).succeeded()
    members, fitting = ["exports/full", "exports/adapter"], folder_of("2.0.0") / "many.csv"
    moved.run("evaluate", ensemble=members, fit_ensemble=fitting, output_dir="mixed", **common).succeeded()
    for now, then, name in [
        ("written", "exports/writer", "eval_results.json"),
        ("written", "exports/writer", "generated_predictions.jsonl"),
        ("mixed", "ensemble", "ensemble.json"),
    ]:
        assert keys_in(moved.prefix / now / name) >= keys_in(stored / then / name)

"""Runs each cell of docs/combinations.md, but for those that need a GPU."""

import csv
import json
import re
import shutil
from itertools import combinations

import numpy as np
import pytest
from safetensors.numpy import load_file

from squad_job.model.model_types import GENERATIVE, own_types
from squad_job.runtime.files import read_json
from tests import faults, tiny
from tests.combinations import by_model_type, model_types, read_table
from tests.elastic.fleet import Fleet

EAGER = True
TEACHER, LORA, BADAM, MULTI_SPAN = "--teacher", "LoRA, PiSSA", "BAdam", "--multi_span"
DECAY, UNANSWERABLE, FOLDS = "--layerwise_lr_decay", "--add_unanswerable", "--folds"
ENSEMBLE, EXPORT, RETRIEVE, DRAFT = USES = "--ensemble", "export", "--retrieve", "draft"
SEARCH, ELASTIC = "search", "Elastic"
FOR_EACH_MODEL = (TEACHER, LORA, BADAM, MULTI_SPAN, ENSEMBLE, EXPORT)
FLAGS = {
    LORA: {"lora_rank": 2, "lora_init": "pissa"},
    BADAM: {"badam_switch_steps": 3},
    MULTI_SPAN: {"multi_span": True},
    DECAY: {"layerwise_lr_decay": 0.1},
    UNANSWERABLE: {"add_unanswerable": 1, "max_eval_samples": 12},
    FOLDS: {"folds": 2, "validation_file": None, "max_eval_samples": None},
}
QUESTION = "When does the ferry leave?"
DOCUMENTS = {"bus.txt": "The bus stops at the old mill.", "ferry.txt": "The ferry leaves the north pier at seven."}
MESSAGES = {
    "No (1)": "one layer again and again",
    "No (2)": "is for the extractive task|writes its answers",
    "No (3)": "for extractive models and Llama's family",
    "No (4)": "models that give one answer",
    "No (5)": "each choose which weights learn",
    "No (6)": "is for the evaluate and predict commands",
    "No (7)": "launcher",
    "No (8)": "trains each layer at the full rate",
    "No (9)": "scores each trial on one held-out set",
    "No (10)": "needs a fixed number of ranks",
}
FEATURES, TABLE = read_table("Features")


def types_in(row):
    return ["bert"] if row in FEATURES else model_types(row)


def cases():
    for (row, column), cell in TABLE.items():
        features = {row, column} & set(FEATURES)
        for number, kind in enumerate(types_in(row)[: None if column in FOR_EACH_MODEL else 1] if cell else []):
            is_quick = cell != "Yes" and not (number or features & {*USES, ELASTIC})
            name = f"{row if row in FEATURES else kind} with {column}"
            yield pytest.param(kind, features, cell, id=name, marks=[] if is_quick else [pytest.mark.slow])


def test_the_table_has_every_architecture_and_every_pair():
    kinds = {kind for row, _ in TABLE for kind in types_in(row)}
    assert kinds == by_model_type("C++ kernels").keys() >= {*own_types(), "t5", "gpt2"}
    assert all(TABLE[pair] for pair in combinations(FEATURES, 2))
    assert all(cell for (row, _), cell in TABLE.items() if row not in FEATURES)
    assert set(TABLE.values()) == {"", "Yes", *MESSAGES}


class Refused(Exception):
    pass


def accepted(outcome):
    if "error: " in outcome.stderr:
        by_a_launcher = "exit with status code 2" in outcome.stdout  # It adds a traceback of its own.
        assert by_a_launcher or (outcome.codes == [2] and "Traceback" not in outcome.stderr), outcome.stderr
        raise Refused(outcome.stderr.split("error: ")[1])
    return outcome.succeeded()


def train(job, features, new_twin):
    """Returns the output folder."""
    if SEARCH in features:
        (space := job.prefix / "space.yaml").write_text("weight_decay: [0.01]")
        flags = {"space": space, "n_trials": 1, "output_dir": job.prefix / "study"}
        flags |= {"run_name": None, "logging_dir": None}
        if ELASTIC in features:
            job.flags |= flags
            accepted(Fleet(job, 1).run(command=["search"]))
        accepted(job.run("search", **flags))
        return job.prefix / "study/trials/0/model"
    if features == {ELASTIC, FOLDS}:
        accepted(Fleet(job, 1).run())
    elif ELASTIC in features:  # The rank that ends the run has only what was handed to it.
        accepted((twin := new_twin()).run())
        fleet = Fleet(job, 1)
        fleet.run(fleet.offer_at(0, 2), fleet.kill_at(4, rank=0)).succeeded()
        assert [job.result("train_results.json")[f"ranks_{verb}"] for verb in ("joined", "left")] == [1, 1]
        for tag in ("train_loss", "val_loss"):
            assert job.series(tag) == pytest.approx(twin.series(tag), abs=1e-4)
    else:
        accepted(job.run())
    return job.output


def assert_learnt_as_asked(job, folder, features):
    before, after = (load_file(each / "model.safetensors") for each in (job.flags["model"], folder))
    changed = [name for name in before.keys() & after.keys() if not np.array_equal(before[name], after[name])]
    assert any(re.search(r"\.\d+\.", name) for name in changed)
    assert any(re.search("embed|wte|shared", name) for name in changed) == (not features & {LORA, BADAM})
    assert (folder / "adapter").is_dir() == (LORA in features)
    assert any(job.prefix.glob("cache/teacher*/*")) == (TEACHER in features)
    kinds = set(map(type, read_json(folder / "eval_predictions.json").values()))
    assert kinds == {list if MULTI_SPAN in features else str}
    assert (folder / "eval_unanswerable_results.json").exists() == (UNANSWERABLE in features)
    assert bool(read_json(folder / "squad_job.json").get("cross_validated")) == (FOLDS in features)
    if DECAY in features or not features & {LORA, BADAM}:  # Adam moves each matrix by about the sum of its rates.
        moves = [np.abs(after[name] - before[name]).max() for name in changed if after[name].ndim == 2]
        assert (min(moves) < 0.05 * max(moves)) == (DECAY in features)


def use(job, folder, features):
    """An ensemble of a model and its copy, like an export, must give the model's own answers."""
    job.flags = {"fsx_prefix": job.prefix, "model": folder, "eager": True}
    if features & {RETRIEVE, DRAFT}:  # A random model may give no answer, which shows nothing.
        job.flags |= {"span_threshold": 0.01} if MULTI_SPAN in features else {"version_2_with_negative": False}
    expected = answers(job, with_documents=bool(features & {RETRIEVE, DRAFT}))
    if ENSEMBLE in features:
        job.flags |= {"model": None, "ensemble": [folder, shutil.copytree(folder, job.prefix / "copy")]}
    if EXPORT in features:
        accepted(job.run("export", output_dir="onnx", eager=None, span_threshold=None, version_2_with_negative=None))
        job.flags |= {"model": "onnx", "eager": None}
    if features & {RETRIEVE, DRAFT}:
        assert from_documents(job, features) == expected["q"]
    else:
        assert answers(job, with_documents=False) == expected


def answers(job, *, with_documents):
    """Answers the dev set's first questions, or else the one question from the document that it is about."""
    (file := job.prefix / "q.json").write_text(
        json.dumps([{"id": "q", "question": QUESTION, "context": DOCUMENTS["ferry.txt"]}])
    )
    accepted(job.run("predict", input=file if with_documents else tiny.DEV, max_eval_samples=6, output_dir="answers"))
    return read_json(job.prefix / "answers/predict_predictions.json")


def from_documents(job, features):
    (folder := job.prefix / "documents").mkdir()
    for name, text in DOCUMENTS.items():
        (folder / name).write_text(text)
    flags = {"context_file": folder, "output_dir": "found", "retrieve": 1 if RETRIEVE in features else None}
    if DRAFT not in features:
        accepted(job.run("predict", input="q.json", **flags))
        return read_json(job.prefix / "found/predict_predictions.json")["q"]
    (job.prefix / "questions.txt").write_text(QUESTION)
    accepted(job.run("draft", question_file="questions.txt", **flags))
    with (job.prefix / "found/draft.csv").open(encoding="utf-8-sig", newline="") as sheet:
        (drafted,) = (row["model_answer"] for row in csv.DictReader(sheet) if row["document"].endswith("ferry.txt"))
    return drafted.split(" | ") if MULTI_SPAN in features else drafted


def flags_for(kind, features, folder):
    flags = {"total_steps": 6, "global_batch_size": 4, "max_train_samples": 24, "max_eval_samples": 6}
    if kind in GENERATIVE:
        flags |= {"model": tiny.save_generator(folder, kind), "doc_stride": None, "max_new_tokens": 4}
    else:
        flags["model"] = tiny.save_model(folder, kind)
    for feature in sorted(features, key=FEATURES.index):
        flags |= {"teacher": flags["model"]} if feature == TEACHER else FLAGS.get(feature, {})
    return flags


@pytest.mark.parametrize(("kind", "features", "cell"), list(cases()))
def test_a_pair_works_or_is_refused_with_its_reason(new_job, tmp_path, kind, features, cell):
    flags = flags_for(kind, features, tmp_path)

    def placed_job():
        job = new_job(**flags)
        job.flags |= {"output_dir": job.output, "logging_dir": job.logs}
        return job

    job, verdict = placed_job(), "Yes"
    try:
        folder = train(job, features, placed_job)
        assert_learnt_as_asked(job, folder, features)
        if features & {*USES}:
            use(job, folder, features)
    except Refused as refusal:
        verdict = str(refusal)
    assert re.search(MESSAGES.get(cell, "^Yes$"), verdict), verdict


def print_cpp_ops():
    from squad_job.model.kernels.cpu.library import Ops

    faults.wrap(Ops, "__call__", lambda _, name: print("op", name))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "has_them"), by_model_type("C++ kernels").items())
def test_a_model_runs_on_the_cpp_kernels_if_the_table_says_so(new_job, tmp_path, kind, has_them):
    job = new_job(**flags_for(kind, set(), tmp_path) | {"total_steps": 1})
    assert ("op Attend" in job.run(prepare=[print_cpp_ops]).succeeded().stdout) == has_them


@pytest.mark.slow
@pytest.mark.parametrize("feature", [TEACHER, *FLAGS])
def test_a_feature_trains_the_same_without_those_kernels(new_job, tmp_path, feature):
    flags = flags_for("bert", {feature}, tmp_path)
    usual, plain = new_job(**flags), new_job(**flags)
    usual.run().succeeded()
    outcome = plain.run(environment={"SQUAD_JOB_CPU_KERNELS": "plain"}, prepare=[print_cpp_ops]).succeeded()
    assert "op Attend" not in outcome.stdout
    assert len(losses := usual.series("train_loss")) == 6
    assert plain.series("train_loss") == pytest.approx(losses, abs=1e-4)

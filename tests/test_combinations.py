"""Runs each cell of the table in docs/combinations.md."""

import re
import shutil
from itertools import combinations

import numpy as np
import pytest
from safetensors.numpy import load_file

from squad_job.model.model_types import GENERATIVE, own_types
from squad_job.runtime.files import read_json
from tests import tiny
from tests.elastic.fleet import Fleet
from tests.harness import ROOT

EAGER = True
TEACHER, LORA, BADAM, MULTI_SPAN = "--teacher", "LoRA, PiSSA", "BAdam", "--multi_span"
ENSEMBLE, EXPORT, SEARCH, ELASTIC = "--ensemble", "export", "search", "Elastic"
FLAGS = {
    LORA: {"lora_rank": 2, "lora_init": "pissa"},
    BADAM: {"badam_switch_steps": 3},
    MULTI_SPAN: {"multi_span": True},
}
TYPES = {"XLM-R": "xlm-roberta", "GPT-2": "gpt2"}
MESSAGES = {
    "No (1)": "one layer again and again",
    "No (2)": "is for the extractive task|writes its answers",
    "No (3)": "for extractive models and Llama's family",
    "No (4)": "models that give one answer",
    "No (5)": "each choose which weights learn",
    "No (6)": "is for the evaluate and predict commands",
    "No (7)": "launcher",
}


def read_table():
    lines = (ROOT / "docs/combinations.md").read_text().replace("`", "").splitlines()
    (_, *columns), *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line[:2] == "| ")
    return columns, {(row, column): cell for row, *cells in rows for column, cell in zip(columns, cells, strict=True)}


FEATURES, TABLE = read_table()


def types_in(row):
    return ["bert"] if row in FEATURES else [TYPES.get(name, name.lower()) for name in row.split(", ")]


def cases():
    for (row, column), cell in TABLE.items():
        features = {row, column} & set(FEATURES)
        for number, kind in enumerate(types_in(row)[: 1 if column in (SEARCH, ELASTIC) else None] if cell else []):
            is_quick = cell != "Yes" and not (number or features & {ENSEMBLE, EXPORT, ELASTIC})
            name = f"{row if row in FEATURES else kind} with {column}"
            yield pytest.param(kind, features, cell, id=name, marks=[] if is_quick else [pytest.mark.slow])


def test_the_table_has_every_architecture_and_every_pair():
    assert {kind for row, _ in TABLE for kind in types_in(row)} >= {*own_types(), "t5", "gpt2"}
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
    if ELASTIC in features:  # The rank that ends the run has only what was handed to it.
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


def use(job, folder, features):
    """An ensemble of a model and its copy, like an export, must give the model's own answers."""
    job.flags = {name: job.flags[name] for name in ("validation_file", "max_eval_samples", "fsx_prefix")}
    model = {"model": folder}
    if ENSEMBLE in features:
        model = {"ensemble": [folder, shutil.copytree(folder, job.prefix / "copy")]}
    if EXPORT in features:
        accepted(job.run("export", **model, output_dir="onnx"))
        model = {"model": "onnx"}
    accepted(job.run("evaluate", **model, output_dir="again", eager=None if EXPORT in features else True))
    assert read_json(job.prefix / "again/eval_predictions.json") == read_json(folder / "eval_predictions.json")


@pytest.mark.parametrize(("kind", "features", "cell"), list(cases()))
def test_a_pair_works_or_is_refused_with_its_reason(new_job, tmp_path, kind, features, cell):
    flags = {"total_steps": 6, "global_batch_size": 4, "max_train_samples": 24, "max_eval_samples": 6}
    if kind in GENERATIVE:
        flags |= {"model": tiny.save_generator(tmp_path, kind), "doc_stride": None, "max_new_tokens": 4}
    else:
        flags["model"] = tiny.save_model(tmp_path, kind)
    for feature in features:
        flags |= {"teacher": flags["model"]} if feature == TEACHER else FLAGS.get(feature, {})

    def placed_job():
        job = new_job(**flags)
        job.flags |= {"output_dir": job.output, "logging_dir": job.logs}
        return job

    job, verdict = placed_job(), "Yes"
    try:
        folder = train(job, features, placed_job)
        assert_learnt_as_asked(job, folder, features)
        if features & {ENSEMBLE, EXPORT}:
            use(job, folder, features)
    except Refused as refusal:
        verdict = str(refusal)
    assert re.search(MESSAGES.get(cell, "^Yes$"), verdict), verdict

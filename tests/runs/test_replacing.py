"""A command that writes into a folder again loses nothing of the user's, and leaves no stale score in place."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from squad_job import Config, Trainer
from squad_job.runtime.files import names_under, read_json
from tests import tiny
from tests.harness import Job
from tests.runs.test_uploads import SMALL, sent_from

NOTE = "\n## Our notes\n\nKeep this.\n"


def add_to_card(folder):
    card = ModelCard.load(folder / "README.md")
    card.data.license, card.text = "mit", card.text + NOTE
    ModelCard(f"---\n{card.data.to_yaml()}\n---\n{card.text}").save(folder / "README.md")


def assert_card_keeps_it(folder):
    card = ModelCard.load(folder / "README.md")
    assert (card.data.license, card.text.count(NOTE)) == ("mit", 1)
    return card


def score_into(job, folder, **flags):
    """Returns the files that it wrote, with their content."""
    before = {name: (folder / name).read_bytes() for name in names_under(folder)}
    Job(job.prefix, model=folder, output_dir=folder, **SMALL | flags).run("evaluate").succeeded()
    written = {name: (folder / name).read_bytes() for name in names_under(folder) if name.startswith("eval_")}
    new = {name: content for name, content in written.items() if before.get(name) != content}
    return {name: content for name, content in new.items() if "private" not in name and "review" not in name}


def holds(folder, files):
    assert files
    return all((folder / name).is_file() and (folder / name).read_bytes() == files[name] for name in files)


def test_training_again_keeps_the_card_the_users_sets_and_their_files(new_job):
    job = new_job(**SMALL)
    job.run().succeeded()
    add_to_card(job.output)
    extra = score_into(job, job.output, validation_file=f"extra={tiny.DEV}")
    rescored = score_into(job, job.output, max_eval_samples=3)
    (job.output / "eval_notes.txt").write_text("ours")
    edited = {"config.json": json.dumps(job.result("config.json") | {"note": "ours"}).encode()}
    (job.output / "config.json").write_bytes(edited["config.json"])

    job.run(n_best_size=3).succeeded()
    assert_card_keeps_it(job.output)
    assert holds(job.output, extra), "they are still this model's scores"
    assert holds(job.output / "eval_earlier/1", rescored | edited)

    f1 = job.run(restart=True, learning_rate=0.1, warmup_steps=0).json["f1"]
    assert assert_card_keeps_it(job.output).data.eval_results[1].metric_value == round(f1, 2)
    assert not list(job.output.glob("eval_extra*"))
    assert holds(job.output / "eval_earlier/2", extra)
    assert (job.output / "eval_notes.txt").read_text() == "ours"
    assert [name for name in sent_from(job.output) if "earlier" in name] == []

    before = names_under(job.output)
    job.run(restart=True).succeeded()
    assert names_under(job.output) == before, "the job's own files are just replaced"


def test_exporting_again_keeps_the_card_and_the_scores_while_they_hold(job):
    stored = Path(__file__).parent.parent / "stored/release-1.1.0"
    for name in ("exports/full", "onnx"):
        shutil.copytree(stored / name, job.prefix / name)
    folder, job.flags = job.prefix / "onnx", {"model": "exports/full", "output_dir": "onnx", "eager": True}
    add_to_card(folder)
    as_trained = {"max_seq_length": None, "doc_stride": None}
    scores = score_into(job, folder, validation_file=stored / "questions.csv", **as_trained)
    job.run("export").succeeded()
    assert "exports/full" not in assert_card_keeps_it(folder).text
    assert holds(folder, scores)

    job.run("export", quantize=True).succeeded()
    assert "float32 from" not in assert_card_keeps_it(folder).text
    assert not (folder / "eval_results.json").exists()
    assert holds(max((folder / "eval_earlier").iterdir()), scores)

    Trainer(Config(model_name_or_path=stored / "exports/full")).save_model(folder)
    assert assert_card_keeps_it(folder).text == NOTE
    assert not (folder / "model.onnx").exists()


@pytest.mark.parametrize("is_same", [True, False])
def test_saving_again_keeps_the_users_files_and_moves_another_models_scores(tiny_model, others, tmp_path, is_same):
    Trainer(Config(model_name_or_path=tiny_model)).save_model(tmp_path)
    own = {"README.md": b"# Caf\xe9\r\n", "model.onnx": b"ours"}
    scores = {"eval_results.json": b'{"f1": 50}', "generation_config.json": b'{"top_k": 3}'}
    for name, content in (own | scores).items():
        (tmp_path / name).write_bytes(content)
    Trainer(Config(model_name_or_path=tiny_model if is_same else others[1])).save_model(tmp_path)
    assert read_json(tmp_path / "config.json")["model_type"] == ("bert" if is_same else "distilbert")
    assert holds(tmp_path, own)
    assert (holds(tmp_path, scores), holds(tmp_path / "eval_earlier/1", scores)) == (is_same, not is_same)

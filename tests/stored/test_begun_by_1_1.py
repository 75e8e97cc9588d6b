"""Release 1.1.0 itself, from git, trains each run. Today's job must then finish it the same from half way."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from benchmarks.release import release_checkout
from tests import tiny
from tests.harness import ROOT, Job, python

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent
LONG = " ".join(["b"] * 44)
# NumPy 1 wrote the number that the schedule reads otherwise.
PROGRAM = """
import dataclasses, numpy, program, tensorflow as tf
numpy.set_printoptions(legacy={legacy!r})
trainer = program.trainer()
trainer = type(trainer)(
    dataclasses.replace(trainer.config, run_name=None, output_dir=None, checkpoint_dir=None),
    optimizer=tf.keras.optimizers.SGD(tf.keras.optimizers.schedules.CosineDecay(0.1, 6)),
    schedule=program.schedule,
    compute_loss=lambda start, end, starts, ends: tf.nn.sparse_softmax_cross_entropy_with_logits(starts, start),
)
trainer.{call}
"""


@pytest.fixture(scope="module")
def release():
    """The environment in which `python` runs 1.1.0."""
    if not (folder := release_checkout()):
        pytest.skip("this checkout lacks the release's commit")
    return os.environ | {"PYTHONPATH": str(folder)}


@pytest.fixture
def begun(tiny_model, tmp_path, release):
    def begun(model_type="bert", **flags):
        """Returns the job as 1.1.0 had it at step 6 of 12, with that release's end in `finished`."""
        usual = {"model": tiny_model, "eager": True, "report_to": "none", "total_steps": 12, "learning_rate": 1e-2}
        job = Job(tmp_path, **usual | {"checkpoint_frequency": 3, "save_total_limit": 0} | flags)
        for name in ("output", "checkpoints", "logs"):
            setattr(job, name, Path(str(getattr(job, name)).replace("bert-squad", f"{model_type}-squad")))
        python("-m", "squad_job", *job.words(), env=release, cwd=tmp_path).succeeded()
        job.finished, job.evaluated = job.output.rename(tmp_path / "finished"), job.series("eval_f1")
        go_back(job, 6)
        return job

    return begun


def go_back(job, step):
    shutil.rmtree(job.output, ignore_errors=True)
    for later in filter(step.__lt__, job.saved_steps()):
        shutil.rmtree(job.checkpoint(later))


def assert_it_ends_the_same(job):
    for step in (6, 9):  # The second checkpoint is today's.
        go_back(job, step)
        stderr = job.run().succeeded().stderr
        assert f"Resuming from step {step}" in stderr
        assert "Scoring has changed" not in stderr
        now, then = (load_file(folder / "model.safetensors") for folder in (job.output, job.finished))
        assert max(np.abs(now[name] - then[name]).max() for name in then) < 1e-4
        assert job.result("eval_predictions.json") == json.loads((job.finished / "eval_predictions.json").read_text())
        assert job.series("eval_f1") == pytest.approx(job.evaluated)


def test_it_keeps_its_limit_on_answers_and_the_steps_that_it_evaluates_at(begun, tmp_path):
    long = tiny.write_squad(tmp_path / "long.json", (f"c {LONG} d", ("a", LONG), ("a a", "c")))
    job = begun(train_file=[long, tiny.TRAIN], validate_frequency=1000, load_best_model_at_end=True)
    assert [*job.evaluated] == [2, 4, 6, 8, 10, 12]
    assert_it_ends_the_same(job)
    assert job.result("run_config.json")["max_answer_length"] == 30
    job.run(restart=True).succeeded()
    assert (job.result("run_config.json")["max_answer_length"], [*job.series("eval_f1")]) == (50, [12])


def test_a_run_with_no_name_keeps_its_rate_and_its_split_of_documents(tiny_model, tmp_path, release):
    rows = [{"question": f"Q{n}?", "context": f"b {n} c", "answer": "c", "document": f"d{n % 2}"} for n in range(40)]
    (tmp_path / "q.json").write_text(json.dumps(rows))
    flags = {"train_file": tmp_path / "q.json", "validation_file": None, "run_name": None, "learning_rate": None}
    job = Job(tmp_path, model=tiny_model, eager=True, report_to="none", checkpoint_frequency=4, **flags)
    python("-m", "squad_job", *job.words(), env=release, cwd=tmp_path).succeeded()
    shutil.rmtree(tmp_path / "models")
    shutil.rmtree(*job.checkpoints.glob("*-step8.ckpt"))
    outcome = job.run()
    assert outcome.json["total"] == 4 and "Resuming from step 4" in outcome.stderr
    (output,) = job.output.parent.iterdir()
    assert json.loads((output / "run_config.json").read_text())["learning_rate"] == 3e-5
    assert job.run(restart=True).json["total"] == 20
    assert "This run has finished" in job.run().succeeded().stderr


def test_a_continued_model_keeps_its_held_out_questions(begun, new_job):
    first = new_job(total_steps=1, eager=True, report_to="none")
    first.run().succeeded()
    record = first.result("eval_private_squad_job.json").popitem()[1]
    (first.output / "squad_job.json").write_text(json.dumps({"trained_contexts": record["trained_contexts"]}))
    job = begun(model=first.output, train_file=[tiny.TRAIN, tiny.DEV], validation_file=None, validation_split=0.25)
    assert_it_ends_the_same(job)
    assert job.result("squad_job.json")["seen_questions"][""] > 0


def test_a_file_that_now_reads_differently_resumes_only_when_told_to(begun):
    job = begun(train_file=ROOT / "tests/data/faults/in-1.1/offset-column-ignored.jsonl")
    job.run().refused("Release 1.1.0 began it")
    stderr = job.run(resume_from_checkpoint=job.checkpoint(6)).succeeded().stderr
    assert "now reads differently" in stderr
    assert "Resuming from step 6" in stderr


def test_a_decoder_keeps_its_windows(begun, tmp_path):
    model = tiny.save_generator(tmp_path / "decoder", "llama")
    job = begun("llama", model=model, doc_stride=None, max_eval_samples=4, max_new_tokens=4)
    assert_it_ends_the_same(job)


@pytest.mark.parametrize(
    ("call", "folders"),
    [("train()", "models/*/*"), ("hyperparameter_search({'max_grad_norm': [1.0]}, n_trials=1)", "searches/*")],
)
def test_a_default_name_with_a_callers_code_is_found_again(release, tmp_path, call, folders):
    shutil.copy(HERE / "begun-on-tensorflow-2.15" / "program.py", tmp_path)
    shutil.copytree(HERE / "release-1.1.0" / "base", tmp_path / "base")
    shutil.copy(HERE / "release-1.1.0" / "questions.csv", tmp_path)
    python("-c", PROGRAM.format(call=call, legacy="1.25"), cwd=tmp_path, env=release).succeeded()
    for _ in range(2):
        python("-c", PROGRAM.format(call=call, legacy=False), cwd=tmp_path).succeeded()
    assert len(list(tmp_path.glob(folders))) == 1

"""`evaluate` and `predict` run on rank 0, and the other ranks only share the forward passes."""

import json
import shutil

import pytest

from tests import tiny

EAGER = True


@pytest.fixture
def hosts(tiny_model, others, tmp_path):
    """A folder for each of two ranks. Both have the models, and only rank 0's has the questions."""
    folders = [tmp_path / "rank0", tmp_path / "rank1"]
    for folder in folders:
        shutil.copytree(tiny_model, folder / "first")
        shutil.copytree(others[0], folder / "second")
    shutil.copy(tiny.DEV, folders[0] / "questions.json")
    return folders


@pytest.fixture
def run(job, hosts):
    job.flags |= {"train_file": None, "validation_file": None, "model": None, "max_eval_samples": 12}
    job.flags |= {"per_device_eval_batch_size": 4}

    def on(ranks, command, **flags):
        """Each number of ranks has its own prefix, so that neither finds the other's logits in a cache."""
        own = {"fsx_prefix": f"prefix{ranks}", "output_dir": f"out{ranks}"}
        return job.run(command, ranks=ranks, folders=hosts[:ranks], **own, **flags)

    return on


def assert_two_ranks_answered_as_one(hosts, name):
    one, two = (json.loads((hosts[0] / folder / name).read_text()) for folder in ("out1", "out2"))
    assert len(one) == 12
    assert two == {id_: [pytest.approx(answer, abs=1e-5) for answer in answers] for id_, answers in one.items()}
    assert sorted(path.name for path in hosts[1].iterdir()) == ["first", "second"]


def test_two_ranks_score_an_ensemble_as_one_does(run, hosts):
    flags = {"ensemble": ["first", "second"], "validation_file": "questions.json"}
    one, two = (run(ranks, "evaluate", **flags) for ranks in (1, 2))
    assert two.json == pytest.approx(one.json, abs=1e-5)
    assert two.stderr.count("Running ") == 2
    assert_two_ranks_answered_as_one(hosts, "eval_nbest_predictions.json")


def test_two_ranks_answer_a_file_as_one_does(run, hosts):
    for ranks in (1, 2):
        run(ranks, "predict", model="first", input="questions.json").succeeded()
    assert_two_ranks_answered_as_one(hosts, "predict_nbest_predictions.json")


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("evaluate", {"ensemble": ["first", "./second"], "validation_file": "questions.json"}),
        ("predict", {"model": "./second", "input": "questions.json"}),
    ],
)
def test_a_model_that_rank_1_lacks_is_one_message_and_exit_2_on_both_ranks(run, hosts, command, flags):
    shutil.rmtree(hosts[1] / "second")
    run(2, command, **flags).refused("On rank 1", "second")
    assert not list(hosts[0].glob("out2/*"))

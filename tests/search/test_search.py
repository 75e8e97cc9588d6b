"""Real searches of a tiny model."""

import json
import random
import shutil
import signal
import subprocess
import sys
import traceback
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from squad_job import Config, Trainer, cli
from squad_job.data.selection import select_examples
from squad_job.errors import InputError, JobError, Terminated
from squad_job.search.ray import _raise_if_trials_were_lost
from squad_job.search.space import Range, read_space
from squad_job.search.trial import TRIAL_MODULE
from tests import tiny
from tests.harness import Outcome, forking, keep_track_of, wait_until

EAGER = True


@pytest.mark.parametrize(
    ("space", "words", "phrase"),
    [
        ("learning_rat: [1]", [], "unknown setting learning_rat. Did you mean --learning_rate"),
        ("dropout: [0.1, 2]", [], "--dropout is '2'"),
        ("learning_rate: {low: 0, high: 1, log: true}", [], "above 0 on a log scale"),
        ("batching: {low: 0, high: 1}", [], "Give a list of values"),
        ("output_dir: [a]", [], "Leave it out"),
        ("total_steps: [1]\nnum_train_epochs: [1]", [], "Keep one"),
        ("seed: [1]", ["--metric", "f1"], "--metric is 'f1'"),
        ("seed: [1]", ["--trial_scheduler", "pbt"], "--backend ray"),
        ("seed: [1]", ["--trial_scheduler", "pbt", "--backend", "ray"], "can change in mid-run"),
        ("seed: [1]", ["--train_file", "missing.csv"], "Cannot read missing.csv"),
    ],
)
def test_bad_input_is_refused_before_any_trial(tmp_path, space, words, phrase):
    (tmp_path / "space.yaml").write_text(space)
    with pytest.raises(InputError, match=phrase):
        cli.dispatch(["search", "--space", str(tmp_path / "space.yaml"), "--fsx_prefix", str(tmp_path), *words])
    assert not (tmp_path / "searches").exists()


def test_a_users_own_search_json_is_never_replaced(tmp_path):
    (space := tmp_path / "search.json").write_text('{"seed": [1]}')
    with pytest.raises(InputError, match="is not from a search"):
        cli.dispatch(["search", "--space", str(space), "--output_dir", str(tmp_path), "--restart"])
    assert space.read_text() == '{"seed": [1]}'


def test_the_default_space_leaves_out_what_the_user_has_fixed():
    assert list(read_space(None, [])) == ["learning_rate", "per_gpu_batch_size", "num_train_epochs", "warmup_ratio"]
    assert list(read_space(None, ["total_steps", "learning_rate"])) == ["per_gpu_batch_size", "warmup_ratio"]


@pytest.fixture
def planned(monkeypatch, tiny_model, tmp_path):
    """Gives a Python caller's search as its trials would get it, and runs none."""
    monkeypatch.setattr("squad_job.search.optuna.run_trials", lambda *_: None)
    monkeypatch.setattr("squad_job.search.study.conclude", lambda search: search)
    usual = {"model_name_or_path": tiny_model, "fsx_prefix": tmp_path, "output_dir": tmp_path / "search"}

    def plan(space=None, examples=None, **settings):
        return Trainer(Config(**usual | settings), **examples or {}).hyperparameter_search(space)

    return plan


def test_the_default_rates_lie_around_the_models_own(planned):
    assert read_space(None, [])["learning_rate"] == Range(1e-5, 2e-4, log=True, whole=False)
    rates = planned(train_file=tiny.TRAIN, lora_rank=2).space["learning_rate"]
    assert (rates.low, rates.high) == (1e-3, 2e-2)


def test_a_search_is_not_resumed_at_another_rate_than_its_default(planned):
    planned({"seed": [1]}, train_file=tiny.TRAIN)
    with pytest.raises(InputError, match="holds another search: --learning_rate"):
        planned({"seed": [1]}, train_file=tiny.TRAIN, learning_rate=3e-5)


@pytest.mark.parametrize("side", ["train_examples", "eval_examples"])
def test_trials_get_a_callers_examples_in_their_groups_and_a_file_by_its_columns(planned, tmp_path, side):
    rows = [{"asks": f"a {n}?", "context": f"b {n}", "answer": "b", "book": str(n // 4)} for n in range(24)]
    (file := tmp_path / "rows.json").write_text(json.dumps(rows))
    settings = {"question_column": "asks", "group_column": "book", "train_file": file}
    search = planned({"seed": [1]}, {side: rows}, **settings)
    ours = select_examples(Config(**search.settings), training=True)
    expected = select_examples(Config(**settings), **{side: rows}, training=True)
    assert (ours.train, ours.held_out) == (expected.train, expected.held_out)
    assert len(ours.held_out[""]) == (4 if side == "train_examples" else 24)


@given(low=st.integers(1, 50), width=st.integers(1, 50), log=st.booleans(), whole=st.booleans(), seed=st.integers())
def test_a_draw_stays_in_its_range(low, width, log, whole, seed):
    value = Range(low, low + width, log, whole).draw(random.Random(seed))
    assert low <= value <= low + width
    assert not whole or isinstance(value, int)


class Searching:
    def __init__(self, job, space, **flags):
        self.job, self.folder = job, job.prefix / "a search?"
        (job.prefix / "space.json").write_text(json.dumps(space))
        flags = {"space": job.prefix / "space.json", "output_dir": self.folder, "total_steps": 10} | flags
        self.flags = {"run_name": None, "report_to": "none"} | flags
        self.words = ["-m", "squad_job", "search", *job.words(**self.flags)]

    def run(self, **flags):
        return self.job.run("search", **self.flags | flags)

    def trials(self):
        return [json.loads(path.read_text()) for path in sorted(self.folder.glob("trials/*/trial.json"))]

    def kill_when(self, condition):
        search = keep_track_of(subprocess.Popen([sys.executable, *self.words], stderr=subprocess.DEVNULL))
        wait_until(lambda: condition(self.trials()) or search.poll() is not None)
        family = psutil.Process(search.pid).children(recursive=True)
        search.kill()
        assert search.wait() == -signal.SIGKILL
        return family

    def finish(self):
        """Also returns the search's own memory, in MB, as each trial ended."""
        with (self.job.prefix / "out").open("w+") as stdout, (self.job.prefix / "err").open("w+") as stderr:
            search = keep_track_of(subprocess.Popen([sys.executable, *self.words], stdout=stdout, stderr=stderr))
            memory = {}

            def has_ended():
                if search.poll() is None:
                    memory[sum(t["state"] != "running" for t in self.trials())] = (
                        psutil.Process(search.pid).memory_info().rss
                    )
                return search.poll() is not None

            wait_until(has_ended, timeout=900)
        out, err = ((self.job.prefix / name).read_text() for name in ("out", "err"))
        outcome = Outcome([search.returncode], out, [err])
        return outcome.succeeded(), [size / 1e6 for size in memory.values()]


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "ranks"), [("optuna", 2), ("ray", 1)])
def test_a_search_prunes_survives_a_kill_and_gives_a_config_that_repeats_its_best(new_job, backend, ranks):
    space = {"learning_rate": {"low": 1e-5, "high": 1e-2, "log": True}, "batch_size": [4, 8]}
    search = Searching(new_job(), space, backend=backend, n_trials=5, metric="val_loss", ranks_per_trial=ranks)
    family = search.kill_when(lambda trials: len(trials) > 1 and trials[1]["reports"])
    before = search.trials()
    outcome, memory = search.finish()
    # Ray's agents take a while to notice that their node has gone, which may be longer than the search's rest.
    wait_until(lambda: not any(each.is_running() and each.status() != "zombie" for each in family), timeout=120)

    trials = search.trials()
    assert trials[0] == before[0]
    assert (trials[1]["params"], trials[1]["reports"][0]) == (before[1]["params"], before[1]["reports"][0])
    assert {trial["state"] for trial in trials} == {"finished", "pruned"}
    assert len(trials) == len(outcome.stdout.splitlines()) - 1 == 5
    assert max(memory[1:-1]) - memory[1] < 30
    assert len(list(search.job.prefix.glob("cache/windows/*"))) == 2

    best = min((trial for trial in trials if trial["state"] == "finished"), key=lambda trial: trial["value"])
    assert outcome.stdout.splitlines()[1 + best["number"]].split()[1] == "best"
    config = json.loads((search.folder / "best_config.json").read_text())
    assert not config.keys() & {"run_name", "output_dir", "fsx_prefix", "checkpoint_dir", "logging_dir"}
    fresh = new_job()
    fresh.flags = {"config": search.folder / "best_config.json", "fsx_prefix": fresh.prefix, "run_name": "run"}
    fresh.run(ranks=ranks).succeeded()
    assert fresh.series("val_loss")[10] == best["value"]


@pytest.mark.slow
def test_a_host_that_is_nearly_full_does_not_end_a_search_with_ray(job, monkeypatch):
    monkeypatch.setenv("RAY_memory_usage_threshold", "0.001")
    search = Searching(job, {"learning_rate": [1e-3]}, backend="ray", n_trials=1, total_steps=2)
    search.finish()
    assert [trial["state"] for trial in search.trials()] == ["finished"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "victim", "code", "phrase"),
    [("optuna", "trial", 143, "told to stop"), ("ray", "trial", 143, "told to stop"), ("ray", "actor", 1, "Ray lost")],
)
def test_a_trial_that_is_stopped_or_loses_its_actor_goes_on_later(job, backend, victim, code, phrase):
    search = Searching(job, {"learning_rate": [1e-3]}, backend=backend, n_trials=1, total_steps=100)
    with (job.prefix / "first").open("w") as log:
        first = keep_track_of(subprocess.Popen([sys.executable, *search.words], stderr=log))
    wait_until(lambda: any(trial["reports"] for trial in search.trials()))
    family = psutil.Process(first.pid).children(recursive=True)
    trial = next(process for process in family if TRIAL_MODULE in process.cmdline())
    trial.terminate() if victim == "trial" else trial.parent().kill()
    assert first.wait() == code
    assert phrase in (job.prefix / "first").read_text()
    assert [trial["state"] for trial in search.trials()] == ["running"]

    search.finish()
    assert [trial["state"] for trial in search.trials()] == ["finished"]
    assert "Resuming from step" in (search.folder / "trials/0/log.txt").read_text()


@pytest.mark.slow
def test_a_population_goes_on_from_its_best_members_checkpoints_across_a_kill(job):
    space = {"learning_rate": {"low": 1e-6, "high": 1e-2, "log": True}}
    search = Searching(
        job, space, backend="ray", trial_scheduler="pbt", n_trials=2, metric="val_loss", evaluate_frequency=3
    )
    search.kill_when(lambda trials: any(trial["generation"] for trial in trials))
    search.finish()
    trials = search.trials()
    assert [trial["state"] for trial in trials] == ["finished"] * 2
    assert trials[0]["reports"][0] == trials[1]["reports"][0], "one took over the other's past"
    assert trials[0]["params"] != trials[1]["params"]


@pytest.fixture(scope="module")
def ended(new_job):
    """A search of two trials, one of which diverges. This seed draws each rate once."""
    job = new_job(max_eval_samples=4)
    (settings := job.prefix / "settings.yaml").write_text("dropout: 0.1")
    search = Searching(job, {"learning_rate": [1e30, 1e-3]}, n_trials=2, total_steps=3, seed=1, config=settings)
    search.run(environment=forking()).succeeded()
    return search


def test_a_resume_after_an_edit_is_refused_with_both_values(ended, tiny_model, tmp_path):
    (settings := tmp_path / "settings.yaml").write_text("dropout: 0.2")
    (space := tmp_path / "space.json").write_text('{"learning_rate": [0.002]}')
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "config.json").write_text((model / "config.json").read_text().replace('"gelu"', '"relu"'))
    phrases = ("--dropout was 0.1, and is now 0.2", "[1e+30, 0.001]", "[0.002]", "was gelu, and is now relu")
    ended.run(config=settings, space=space, model=model).refused(*phrases)


def test_a_trial_that_diverges_fails_alone_and_another_search_is_refused(ended):
    failed, finished = sorted(ended.trials(), key=lambda trial: trial["state"])
    assert (failed["state"], finished["state"]) == ("failed", "finished")
    assert "not finite" in failed["error"]
    assert json.loads((ended.folder / "best_config.json").read_text())["learning_rate"] == 1e-3
    ended.run(direction="minimize").refused("holds another search", "--restart")


def test_ray_tells_a_stopped_trial_from_a_lost_one_by_the_type_of_its_error():
    from ray.exceptions import RayTaskError

    def result_of(cause):
        text = "".join(traceback.format_exception(cause))
        error = RayTaskError("step", text, cause, proctitle="actor", ip="127.0.0.1").as_instanceof_cause()
        return SimpleNamespace(path="ray/3", error=error)

    _raise_if_trials_were_lost([result_of(Terminated("Stopped,\nand saved.")), SimpleNamespace(error=None)])
    with pytest.raises(JobError, match="Ray lost trial 3"):
        _raise_if_trials_were_lost([result_of(OSError("It quotes\nsquad_job.errors.Terminated: Stopped."))])

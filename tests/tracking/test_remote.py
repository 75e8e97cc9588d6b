"""The trackers that have a server, against their real clients."""

import json
import os
import signal
import struct
import subprocess
import sys
import threading
import time
import urllib.request
import zipfile
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import pytest

from squad_job.tracking import remote
from tests import faults
from tests.harness import free_ports, python, wait_until
from tests.tracking import events
from tests.tracking.runs import Driver, logs


def fetch(url, body=None):
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    with suppress(OSError), urllib.request.urlopen(request, timeout=20) as response:
        return response.read()


@contextmanager
def serving(command, url, log, **options):
    with log.open("w") as output:
        server = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=output, cwd=log.parent, start_new_session=True, **options
        )
    try:
        wait_until(lambda: fetch(url) or server.poll() is not None or time.sleep(0.2))
        assert server.poll() is None, log.read_text()
        yield server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@pytest.fixture(scope="module")
def mlflow_server(tmp_path_factory):
    folder, (port,) = tmp_path_factory.mktemp("mlflow"), free_ports(1)
    # It is what `mlflow server` starts, after seconds of importing the same.
    command = [sys.executable, "-m", "uvicorn", "mlflow.server.fastapi_app:app", "--host", "127.0.0.1", "--port", port]
    stores = {"FILE_STORE": "sqlite:///store.db", "ARTIFACT_ROOT": "mlflow-artifacts:/"}
    stores |= {"SERVE_ARTIFACTS": "true", "ARTIFACT_DESTINATION": str(folder / "artifacts")}
    environment = os.environ | {f"_MLFLOW_SERVER_{name}": value for name, value in stores.items()}
    url = f"http://127.0.0.1:{port}"
    with serving(command, f"{url}/health", folder / "log", env=environment) as server:
        server.url = url
        yield server


@pytest.fixture
def mlflow(mlflow_server, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server.url)
    return MlflowClient(mlflow_server.url)


def mlflow_run(client, experiment):
    (run,) = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    return run


def mlflow_series(client, run, tag):
    history = sorted(client.get_metric_history(run.info.run_id, tag), key=lambda metric: metric.timestamp)
    return {metric.step: metric.value for metric in history}


def wandb_records(path):
    """The file is a LevelDB log: blocks of 32 KiB, in which each piece of a record has a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, position, pending, records = path.read_bytes(), 7, b"", []
    while position + 7 <= len(content):
        if (room := -position % 32768) and room < 7:
            position += room
            continue
        _, length, kind = struct.unpack_from("<IHB", content, position)
        pending += content[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole record, or its last piece
            records.append(Record.FromString(pending))
            pending = b""
    return records


def wandb_items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.mark.slow
def test_a_killed_and_resumed_run_reaches_every_tracker_whole(job, mlflow, mlflow_server):
    environment = {
        "MLFLOW_TRACKING_URI": mlflow_server.url,
        "MLFLOW_EXPERIMENT_NAME": "all",
        "WANDB_MODE": "offline",
        "WANDB_PROJECT": "qa",
        "COMET_START_ONLINE": "false",
        "COMET_PROJECT_NAME": "qa",
        "HOME": str(job.prefix),
    }
    flags = {"report_to": ["tensorboard", "mlflow", "wandb", "comet_ml"], "log_model": True, "debug": True}
    run = partial(job.run, ranks=2, environment=environment, checkpoint_frequency=3, evaluate_frequency=4, **flags)

    # A stop, and then a kill that leaves steps in the trackers which the checkpoint lacks.
    assert run(prepare=[faults.at_update(0, faults.send(signal.SIGTERM))]).codes == [143, 143]
    assert mlflow_run(mlflow, "all").info.status == "KILLED"
    assert run(prepare=[faults.at_update(5, partial(time.sleep, 3)), faults.at_update(5, faults.die)]).codes[0] == -9
    outcome = run()
    assert outcome.json == job.result("eval_results.json")
    assert outcome.stderr.count("warning") == outcome.stderr.count("no better than never answering")
    expected = {tag: job.series(tag) for line in job.metrics() for tag in line if tag != "step"}
    assert list(expected["train_loss"]) == list(range(1, 9))

    found = mlflow_run(mlflow, "all")
    assert {tag: mlflow_series(mlflow, found, tag) for tag in expected} == expected
    assert len(mlflow.get_metric_history(found.info.run_id, "train_loss")) == 8
    assert (found.info.status, found.info.run_name) == ("FINISHED", "run")
    assert (found.data.params["learning_rate"], found.data.params["model.hidden_size"]) == ("0.001", "32")
    uploaded = mlflow.download_artifacts(found.info.run_id, "model/model.safetensors", str(job.prefix))
    assert Path(uploaded).read_bytes() == (job.output / "model.safetensors").read_bytes()

    files = sorted(job.logs.glob("wandb/offline-run-*/*.wandb"))
    assert len({path.name for path in files}) == 1
    records = wandb_records(files[-1])
    rows = [wandb_items(record.history.item) for record in records if record.HasField("history")]
    assert {tag: {row["step"]: row[tag] for row in rows if tag in row} for tag in expected} == expected
    began = next(record.run for record in records if record.HasField("run"))
    assert (began.project, began.display_name) == ("qa", "run")
    assert any(wandb_items(record.config.update).get("model.hidden_size") == 32 for record in records)
    assert any(record.artifact.type == "model" for record in records)
    assert [
        [r.exit.exit_code for r in wandb_records(path) if r.HasField("exit")] for path in (files[0], files[-1])
    ] == [[255], [0]]
    (table,) = (json.loads(path.read_text()) for path in files[-1].parent.glob("files/media/table/*.json"))
    assert table["data"]
    assert all(job.result("eval_predictions.json")[id_] == answer and f1 < 1 for id_, _, answer, _, f1 in table["data"])

    archives = [zipfile.ZipFile(path) for path in sorted(job.logs.glob("comet/*.zip"), key=os.path.getmtime)]
    archives = [
        archive for archive in archives if "experiment.json" in archive.namelist()
    ]  # A kill leaves half of one.
    described = [json.loads(archive.read("experiment.json")) for archive in archives]
    assert len({(each["offline_id"], each["project_name"]) for each in described}) == 1
    messages = [json.loads(line)["payload"] for line in archives[-1].read("messages.json").splitlines()]
    points = [message["metric"] for message in messages if message.get("metric")]
    assert {
        tag: {p["step"]: p["metricValue"] for p in points if p["metricName"] == tag} for tag in expected
    } == expected
    assert all(word in json.dumps(messages) for word in ('"finished"', "model.hidden_size", "model.safetensors"))

    scalars, reader = events.scalars(job.logs), events.read(job.logs)
    assert all(dict(scalars[tag]) == pytest.approx(series, rel=1e-6) for tag, series in expected.items())
    assert b"demo-dev-001" in reader.Tensors("answers")[-1].tensor_proto.string_val[0]
    assert {"BiasAdd", "BiasAddGrad"} <= {node.op for node in reader.Graph().node}
    assert_a_running_tensorboard_shows_the_hparams(job)


def assert_a_running_tensorboard_shows_the_hparams(job):
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "tensorboard.main", f"--logdir={job.logs.parent}", "--host=127.0.0.1"]
    url = f"http://127.0.0.1:{port}/data"
    with serving([*command, f"--port={port}", "--load_fast=false"], f"{url}/runs", job.prefix / "tensorboard.log"):
        wait_until(lambda: b"final_f1" in (fetch(f"{url}/plugin/scalars/tags") or b""))
        query = {"allowedStatuses": ["STATUS_SUCCESS"], "sliceSize": 9}
        (group,) = json.loads(fetch(f"{url}/plugin/hparams/session_groups", json.dumps(query).encode()))[
            "sessionGroups"
        ]
    assert group["hparams"]["learning_rate"] == 1e-3
    scores = {metric["name"]["tag"]: metric["value"] for metric in group["metricValues"]}
    assert scores["final_f1"] == pytest.approx(job.result("eval_results.json")["f1"])


def test_azure_joins_its_own_run_within_its_limits(mlflow, monkeypatch, tmp_path):
    from squad_job.tracking.builtin import load_trackers

    started = mlflow.create_run(mlflow.create_experiment("azure"))
    for name in ("MLFLOW_RUN_ID", "AZUREML_RUN_ID"):
        monkeypatch.setenv(name, started.info.run_id)
    trackers = load_trackers(["azureml", "mlflow"])
    history = logs(*map(float, range(1200)))
    Driver(trackers, tmp_path, history=history, model_config={f"odd name {n}": "x" * 9000 for n in range(101)}).end(
        "failed"
    )
    found = mlflow_run(mlflow, "azure")
    assert found.info.status == "FAILED"
    assert found.data.params["model.odd_name_100"] == "x" * 500
    assert mlflow_series(mlflow, found, "train_loss") == {log.step: log.tags["train_loss"] for log in history}


@pytest.mark.slow
def test_azure_gets_a_killed_and_resumed_run(job, mlflow, mlflow_server):
    started = mlflow.create_run(mlflow.create_experiment("azure job"))
    environment = {"MLFLOW_TRACKING_URI": mlflow_server.url, "MLFLOW_RUN_ID": started.info.run_id}
    run = partial(job.run, ranks=2, environment=environment, checkpoint_frequency=3, report_to="azureml")
    run(prepare=[faults.at_update(5, faults.die)])
    run().succeeded()
    found = mlflow_run(mlflow, "azure job")
    assert found.info.status == "FINISHED"
    assert mlflow_series(mlflow, found, "train_loss") == job.series("train_loss")


@pytest.mark.parametrize("stop", [pytest.param(signal.SIGSTOP, marks=pytest.mark.slow), signal.SIGKILL])
def test_the_job_finishes_without_its_mlflow_server(job, mlflow_server, stop):
    """The last of the tests that need the server."""
    environment = {"MLFLOW_TRACKING_URI": mlflow_server.url.replace("//", "//me:hunter2@")}
    ranks = job.start(
        report_to="mlflow",
        eager=True,
        environment=environment,
        prepare=[faults.at_update(4, partial(os.killpg, mlflow_server.pid, stop))],
    )
    outcome = ranks.wait()
    with suppress(ProcessLookupError):
        os.killpg(mlflow_server.pid, signal.SIGCONT)
    assert outcome.json == job.result("eval_results.json")
    assert outcome.stderr.count("Cannot report to mlflow") == 1
    assert outcome.stderr.count("warning: ") == 1 + outcome.stderr.count("no better than never answering")
    assert list(job.series("train_loss")) == list(range(1, 9))
    assert "hunter2" not in outcome.stderr + (job.output / "run_config.json").read_text()


@pytest.mark.parametrize(
    ("tracker", "environment", "phrase"),
    [
        ("mlflow", {}, "needs MLFLOW_TRACKING_URI"),
        ("mlflow", {"MLFLOW_TRACKING_URI": "http://me:hunter2@127.0.0.1:9"}, "Cannot use MLflow"),
        ("azureml", {}, "az ml workspace show"),
        ("wandb", {}, "WANDB_API_KEY"),
        ("comet_ml", {}, "COMET_API_KEY"),
    ],
)
def test_a_tracker_that_is_not_configured_stops_the_job_before_it_trains(job, tracker, environment, phrase):
    assert "hunter2" not in job.run(report_to=tracker, environment=environment | {"HOME": str(job.prefix)}).refused(
        phrase
    )
    assert not job.logs.exists()


def test_a_tracker_that_is_not_installed_names_its_extra(tmp_path):
    program = "import sys; sys.modules['wandb'] = None; from squad_job.cli import main; main()"
    python("-c", program, "search", "--report_to", "wandb", "--output_dir", tmp_path).refused(
        "the extra 'wandb'", "pip install 'wandb<1,>=0.20'"
    )


class Flaky(remote.RemoteTracker):
    name = "flaky"

    def __init__(self):
        self.up, self.hung, self.steps, self.status = True, False, [], None

    def connect(self, run):
        pass

    def send(self, entries):
        if self.hung:
            threading.Event().wait(60)
        if not self.up:
            raise ConnectionError("https://me:hunter2@example.invalid refuses token-1234")
        self.steps += [entry.step for entry in entries]

    def upload(self, run):
        raise AssertionError("no model was to be logged")

    def finish(self, run):
        self.status = run.status


@pytest.fixture
def warnings(monkeypatch):
    seen = []
    monkeypatch.setattr(remote.log, "warning", lambda text, *values: seen.append(text % values))
    return seen


def test_what_an_outage_held_up_is_sent_later(tmp_path, warnings, monkeypatch):
    monkeypatch.setenv("FLAKY_API_KEY", "token-1234")
    tracker = Flaky()
    tracker.up = False
    driver = Driver({"flaky": tracker}, tmp_path).log(logs(3.0, 2.0))
    wait_until(lambda: warnings)
    tracker.up = True
    driver.log(logs(1.0, first=3)).end()
    assert (tracker.steps, tracker.status) == ([1, 2, 3], "finished")
    assert len(warnings) == 1
    assert "https://***@example.invalid refuses $FLAKY_API_KEY" in warnings[0]


def test_a_hung_tracker_is_left_behind(tmp_path, warnings, monkeypatch):
    monkeypatch.setattr(remote, "TIMEOUT_SECONDS", 0.1)
    tracker = Flaky()
    tracker.hung = True
    Driver({"flaky": tracker}, tmp_path).log(logs(3.0)).end()
    assert tracker.status is None
    assert ["does not answer" in warning for warning in warnings] == [True]


def test_wandbs_settings_file_is_followed(job):
    (job.prefix / "wandb").mkdir()
    (job.prefix / "wandb/settings").write_text("[default]\nmode = offline\nproject = harbour\n")
    job.run(report_to="wandb", total_steps=1, eager=True, max_eval_samples=1).succeeded()
    (path,) = job.logs.glob("wandb/offline-run-*/*.wandb")
    assert {record.run.project for record in wandb_records(path) if record.HasField("run")} == {"harbour"}

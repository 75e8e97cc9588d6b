import json
import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.request import urlopen

from squad_job.config import Config
from squad_job.tracking.builtin import load_trackers
from tests.harness import ROOT, free_ports, wait_until
from tests.tracking import events
from tests.tracking.runs import Driver, logs


def track(folder, name, *, history=(), logs=()):
    return Driver(load_trackers(Config().report_to), folder, name, history, train_file="<b>*a*</b>").log(logs)


def test_a_resume_drops_the_steps_that_it_will_repeat(tmp_path):
    track(tmp_path, "run", logs=logs(4.0, 3.0, 2.0))
    track(tmp_path, "run", history=logs(4.0), logs=logs(1.0, first=2))
    assert events.scalars(tmp_path) == {"train_loss": [(1, 4.0), (2, 1.0)]}
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert lines == [{"step": 1, "train_loss": 4.0}, {"step": 2, "train_loss": 1.0}]


def test_another_run_in_the_same_folder_keeps_its_logs(tmp_path):
    track(tmp_path, "first", logs=logs(4.0))
    track(tmp_path, "second", logs=logs(3.0))
    assert json.loads((tmp_path / "metrics.first.jsonl").read_text())["train_loss"] == 4.0
    assert sorted(events.scalars(tmp_path)["train_loss"]) == [(1, 3.0), (1, 4.0)]


def test_the_settings_are_shown_as_text_and_not_as_markup(tmp_path):
    from tensorboard.plugin_util import markdown_to_safe_html

    track(tmp_path, "run")
    (text,) = events.read(tmp_path).Tensors("settings")[0].tensor_proto.string_val
    assert "&lt;b&gt;*a*&lt;/b&gt;" in markdown_to_safe_html(text)


def test_a_tracker_that_cannot_write_leaves_the_others_going(tmp_path):
    driver = track(tmp_path, "run")
    (tmp_path / "metrics.jsonl").unlink()
    (tmp_path / "metrics.jsonl").symlink_to("/dev/full")
    driver.log(logs(2.0))
    assert events.scalars(tmp_path) == {"train_loss": [(1, 2.0)]}


def test_the_readmes_tensorboard_command_serves_the_curves_without_pkg_resources(tmp_path):
    (folder := tmp_path / "runs/logs/bert-squad/run").mkdir(parents=True)
    track(folder, "run", logs=logs(4.0, 3.0)).end()
    (tmp_path / "pkg_resources.py").write_text("raise ModuleNotFoundError('Current setuptools has no pkg_resources')")
    program, *words = re.search(r"`(tensorboard --logdir .*?)`", (ROOT / "README.md").read_text())[1].split()
    (port,) = free_ports(1)
    url = f"http://localhost:{port}/data/plugin/scalars/scalars?run=bert-squad/run&tag=train_loss"
    command = [Path(sys.executable).with_name(program), *words, f"--port={port}"]
    points = []

    def has_points():
        assert server.poll() is None
        with suppress(OSError), urlopen(url) as reply:
            points[:] = [(step, value) for _, step, value in json.load(reply)]
        return len(points) == 2

    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)}) as server:
        try:
            wait_until(has_points, 120)
        finally:
            server.terminate()
    assert points == [(1, 4.0), (2, 3.0)]

"""The Horovod that install_horovod.sh builds. Its servers here listen on the loopback address alone."""

import base64
import io
import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import pytest
from horovod.runner.common.util.network import Wire
from horovod.runner.elastic import worker
from horovod.runner.elastic.rendezvous import create_rendezvous_handler
from horovod.runner.http.http_server import RendezvousHTTPServer

from squad_job.runtime import horovod_library
from tests.harness import ROOT


class Touches:
    """Makes a file if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture
def elastic_driver():
    """Yields the address at which a worker registers, and the registrations."""
    registered = []
    handler = create_rendezvous_handler(SimpleNamespace(register_worker_server=lambda *given: registered.append(given)))
    with RendezvousHTTPServer(("127.0.0.1", 0), handler, False) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}/worker_addresses/host:0", registered
        server.shutdown()


def status_of(url, body=None):
    try:
        return urllib.request.urlopen(urllib.request.Request(url, body, method="PUT" if body else "GET")).status
    except urllib.error.HTTPError as error:
        return error.code


def test_the_elastic_driver_loads_no_pickle(elastic_driver, tmp_path):
    url, registered = elastic_driver
    assert status_of(url, base64.b64encode(pickle.dumps(Touches(tmp_path / "loaded")))) == 400
    assert (list(tmp_path.iterdir()), registered) == ([], [])


def test_the_elastic_driver_registers_a_worker_and_does_not_serve_its_key(elastic_driver):
    url, registered = elastic_driver
    assert status_of(url, json.dumps({"addresses": {"lo": [["127.0.0.1", 9]]}, "key": "6b6579"}).encode()) == 200
    assert registered == [("host", 0, {"lo": [("127.0.0.1", 9)]}, b"key")]
    assert status_of(url) == 404


@pytest.mark.parametrize("side", [worker.WorkerNotificationService, worker.WorkerNotificationClient])
def test_a_notification_is_no_pickle_even_with_the_right_key(side, tmp_path):
    Wire(b"key").write(Touches(tmp_path / "loaded"), message := io.BytesIO())
    with pytest.raises(ValueError, match="decode"):
        side.WIRE(b"key").read(io.BytesIO(message.getvalue()))
    assert list(tmp_path.iterdir()) == []


def forget_a_patch():
    horovod_library._PACKAGE = ROOT


def test_a_horovod_with_other_patches_is_named_by_the_doctor_and_refused_for_an_elastic_job(job):
    assert horovod_library.has_our_patches()
    job.run(environment={"HOROVOD_ELASTIC": "1"}, prepare=[forget_a_patch]).refused("CVE-2024-10190", "install_horovod")
    job.flags = {}
    assert "lacks this release's patches" in job.run("doctor", prepare=[forget_a_patch]).succeeded().stdout


@pytest.mark.slow
def test_a_patch_that_does_not_apply_stops_the_build(tmp_path):
    shutil.copy(ROOT / "squad_job/install_horovod.sh", tmp_path)
    first = min(shutil.copytree(ROOT / "squad_job/horovod_patches", tmp_path / "horovod_patches").iterdir())
    first.write_text(first.read_text().replace(" # TF SOURCES", " # Another comment"))
    command = ["bash", tmp_path / "install_horovod.sh", sys.executable]
    environment = os.environ | {"SQUAD_JOB_WHEELS": str(tmp_path / "wheels")}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert f"{first} does not apply" in done.stderr
    assert not (tmp_path / "wheels").exists()

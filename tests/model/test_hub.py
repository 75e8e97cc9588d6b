"""A Hub on loopback that is down, or lacks the model."""

import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests import tiny
from tests.harness import python

# The Hub's client waits 23 seconds in all between its retries.
IMPATIENT = "import time; time.sleep = lambda seconds: None; from squad_job.cli import main; main()"


@pytest.mark.parametrize(
    ("status", "phrase"),
    [(503, "Cannot download config.json of some/model (503)"), (429, "(429)"), (404, "Cannot find the model")],
)
def test_an_outage_is_not_taken_for_a_missing_model(tmp_path, status, phrase):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(status)

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        variables |= {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        outcome = python("-c", IMPATIENT, "inspect", tiny.DEV, "--model", "some/model", env=os.environ | variables)
        server.shutdown()
    outcome.refused(phrase)

"""Serves `harness.forking` from a process that has loaded the simulated GPU's libraries, until its input closes."""

import json
import sys

from tests import harness

if __name__ == "__main__":
    print(json.dumps(harness.forking()), flush=True)
    sys.stdin.read()
    harness.kill_leftovers()

"""Runs one rank of a search's trial. It is not a command for users."""

import atexit
import pickle
import socket
import sys
import threading
from pathlib import Path
from typing import Any

from squad_job.cli.program import run_as_program, started
from squad_job.config.given import make_config
from squad_job.errors import Terminated
from squad_job.platforms.link import Link
from squad_job.runtime.launch import launched_as
from squad_job.runtime.lease import Lease
from squad_job.search.reporter import Reporter


def _run_trial() -> Any:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(sys.argv[1])
    except OSError:
        raise Terminated("The search has gone.") from None
    link = Link("search", connection.makefile("rb"), connection.makefile("wb"))
    link.send({"rank": launched_as()[0]})
    if (work := link.receive()) is None:
        raise Terminated("The search has gone.")
    reporter = Reporter(link, work["metric"])
    if launched_as()[0] == 0:
        threading.Thread(target=reporter.listen, daemon=True).start()
        (lease := Lease(Path(work["lock"]), advice=None)).acquire()
        atexit.register(lease.release)
    config = started(make_config(work["settings"]))
    from squad_job.api import Trainer
    from squad_job.runs.identity import ResumeRules

    # From the process that started this one, over a socket that only its user can reach.
    given = pickle.loads(bytes.fromhex(work["overrides"])) if work["overrides"] else {}
    if described := given.pop("optimizer", None):
        kind, settings, attributes = described
        given["optimizer"] = kind.from_config(settings)
        for name, value in attributes.items():
            setattr(given["optimizer"], name, value)
    may_change, defaults = frozenset(work["may_change"]), work["defaults_version"]
    # The search has already checked its trials' data.
    rules = ResumeRules(may_change=may_change, defaults_version=defaults, accepts_other_data=True)
    return Trainer(config, **given)._train(rules, reporter)


if __name__ == "__main__":
    run_as_program(_run_trial)

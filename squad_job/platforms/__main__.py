"""The entry point of the image and of `launch/run.sh`. It detects the platform from its arguments and environment."""

import os
import sys
from pathlib import Path

from squad_job.config.paths import sagemaker_root
from squad_job.errors import Failure, InputError, JobError
from squad_job.platforms import launcher, pods, sagemaker_host
from squad_job.runtime.gpus import count_gpus
from squad_job.runtime.signals import exit_at_once, on_stop_signals

_ONE_PROCESS = {"prepare", "inspect", "score", "search", "submit", "compare", "export", "serve"}


def start(argv: list[str]) -> int:
    if argv == ["train"] and sagemaker_host.is_here():
        return sagemaker_host.train()
    if argv == ["worker"]:
        return pods.run_worker()
    if argv[:1] == ["elastic"]:
        pods.exec_horovodrun(argv[1:])
    if argv[:1] == ["rank"]:
        pods.exec_rank(argv[1:])
    if argv == ["serve"]:  # as SageMaker starts an endpoint, which it calls from outside the container
        port = os.environ.get("SAGEMAKER_BIND_TO_PORT", "8080")
        argv = ["serve", "--model", str(sagemaker_root() / "model"), "--host", "0.0.0.0", "--port", port]
    ranks = launcher.number_from_environment("RANKS", None)
    program = ["-m", "squad_job", *argv]
    if argv[:1] == ["--module"]:  # as a search starts its trials
        program = ["-m", *argv[1:]]
    if argv == ["demo"]:
        program, ranks = ["-m", "squad_job.demo"], ranks or (1 if count_gpus() == 1 else 2)
    listing = _host_listing()
    needs_no_ranks = _ONE_PROCESS & set(argv[:1]) or {"--help", "-h", "--version"} & set(argv)
    if needs_no_ranks or (listing is None and (ranks or count_gpus()) <= 1):
        os.execv(sys.executable, [sys.executable, *program])

    hosts = [launcher.this_host(ranks)] if listing is None else launcher.hosts_by_ssh(listing, ranks)
    outcome = launcher.launch(hosts, program, folder=Path.cwd(), environment=launcher.forwarded_environment())
    if outcome.reason:
        Failure(outcome.reason).report()
    return outcome.code


def _host_listing() -> str | None:
    if not (path := os.environ.get("HOSTFILE")):
        return os.environ.get("HOSTS") or None
    try:
        return Path(path).read_text()
    except OSError as error:
        raise InputError(f"Cannot read HOSTFILE {path}: {error.strerror}. Check the path.") from None


if __name__ == "__main__":
    on_stop_signals(exit_at_once)  # A container's first process has no default handlers.
    try:
        code = start(sys.argv[1:])
    except JobError as failure:
        print(f"error: {failure}", file=sys.stderr, flush=True)
        Failure(str(failure)).report()
        code = failure.exit_code
    os._exit(code)  # Threads may still be reading from hosts that have vanished.

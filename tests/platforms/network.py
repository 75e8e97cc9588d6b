"""Separate hosts on this machine: network namespaces joined by a switch, with no way out and a disk each."""

import os
import shutil
import subprocess
import sys
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.harness import TIMEOUT, Outcome, keep_track_of

NAMES = ["algo-1", "algo-2"]
# Each host has its own /opt/ml and /etc/hosts, and cannot see the other's disk.
_ENTER = """
set -e
hostname "$1"
mount --bind "$2/hosts" /etc/hosts
mount --bind "$2/ml" /opt/ml
mount --bind -o ro /opt/ml/input/data /opt/ml/input/data
mount -t tmpfs none "$2/.."
mount -t tmpfs none /run
cd /opt/ml
shift 2
exec "$@"
"""


def require(*programs):
    missing = [name for name in programs if not shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin")]
    if os.geteuid() or missing:
        pytest.skip(f"needs root and {', '.join(programs)} (scripts/system_packages.sh test)")


class Running:
    def __init__(self, command, log, **options):
        self._log = log
        with log.with_suffix(".out").open("w") as stdout, log.open("w") as stderr:
            self.process = keep_track_of(
                subprocess.Popen(list(map(str, command)), stdout=stdout, stderr=stderr, **options)
            )

    @property
    def stderr(self):
        return self._log.read_text()

    def wait(self, timeout=TIMEOUT):
        return Outcome([self.process.wait(timeout)], self._log.with_suffix(".out").read_text(), [self.stderr])


@dataclass
class Machine:
    name: str
    namespace: str
    folder: Path

    @property
    def ml(self):
        return self.folder / "ml"

    def start(self, *command, **variables):
        enter = ["ip", "netns", "exec", self.namespace, "unshare", "--mount", "--uts", "sh", "-c", _ENTER, "sh"]
        environment = os.environ | {"HF_HOME": "/opt/ml/empty", "TMPDIR": "/opt/ml/tmp"} | variables
        log = self.folder / f"{uuid.uuid4().hex}.log"
        return Running([*enter, self.name, self.folder, *command], log, env=environment)

    def enter_image(self, *words, **variables):
        return self.start(sys.executable, "-m", "squad_job.platforms", *words, **variables)

    def pull_cable(self):
        ip("-n", self.namespace, "link", "set", "eth0", "down")


def ip(*words):
    subprocess.run(["ip", *words], check=True)


def new_machines(folder, count=2):
    require("ip", "unshare")
    made_mount_point = not Path("/opt/ml").exists()
    Path("/opt/ml").mkdir(exist_ok=True)
    addresses = {f"algo-{number}": f"10.213.0.{number}" for number in range(1, count + 1)}
    machines = [Machine(name, f"squad-{uuid.uuid4().hex[:8]}", folder / "disks" / name) for name in addresses]
    switch = f"squad-{uuid.uuid4().hex[:8]}"
    try:
        ip("netns", "add", switch)
        ip("-n", switch, "link", "add", "switch", "up", "type", "bridge")
        for machine in machines:
            ip("netns", "add", machine.namespace)
            ip("-n", switch, "link", "add", machine.name, "type", "veth", "peer", "eth0", "netns", machine.namespace)
            ip("-n", switch, "link", "set", machine.name, "master", "switch", "up")
            ip("-n", machine.namespace, "address", "add", f"{addresses[machine.name]}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                ip("-n", machine.namespace, "link", "set", device, "up")
            for part in ("input/config", "input/data", "output", "model", "checkpoints", "tmp"):
                (machine.ml / part).mkdir(parents=True)
            listing = {"localhost": "127.0.0.1"} | addresses
            (machine.folder / "hosts").write_text("".join(f"{address} {name}\n" for name, address in listing.items()))
        yield machines
    finally:
        for namespace in (switch, *(machine.namespace for machine in machines)):
            subprocess.run(["ip", "netns", "delete", namespace])
        if made_mount_point:
            Path("/opt/ml").rmdir()

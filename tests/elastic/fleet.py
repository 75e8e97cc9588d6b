"""A real elastic horovodrun, whose hosts are names of this machine, and things that happen to its ranks."""

import os
import pickle
import sys
import time
from functools import partial
from pathlib import Path

from squad_job.distributed.joining import join
from squad_job.runtime.launch import launched_as
from tests import faults
from tests.harness import ROOT

HOSTS = ["localhost", "127.0.0.1", "127.0.1", "127.1"]
_RANK = ("-m", "tests.elastic.rank")
HOROVODRUN = Path(sys.executable).with_name("horovodrun")


class Fleet:
    def __init__(self, job, hosts):
        self.job, self._listing, self.script = job, job.prefix / "hosts", job.prefix / "discover.sh"
        self.offer(hosts)
        self.script.write_text(f"#!/bin/sh\ncat {self._listing}\n")
        self.script.chmod(0o755)
        self._marks = 0

    def offer(self, hosts):
        """A number stands for the first so many."""
        _list(self._listing, hosts)

    def once(self, action, rank=None):
        """Work is done again after a change, and by another process, which must not meet the same end."""
        self._marks += 1
        return partial(_once, self.job.prefix / f"mark{self._marks}", action, rank)

    def kill_at(self, update, rank):
        return faults.at_update(update, self.once(faults.die), rank)

    def offer_at(self, update, hosts):
        return faults.at_update(update, self.once(partial(_offer, self._listing, hosts)))

    def start(self, *prepare, command=(), launcher=(), fewest=1, environment=None, program=_RANK, **flags):
        from tests.platforms.network import Running

        (self.job.prefix / "faults").write_bytes(pickle.dumps(prepare))
        words = [
            *self.job.runner,
            HOROVODRUN,
            "--min-np",
            fewest,
            "--max-np",
            4,
            "--host-discovery-script",
            self.script,
            *launcher,
        ]
        words += ["--network-interface", "lo", sys.executable, *program, self.job.prefix / "faults"]
        words += [*command, *self.job.words(**flags)]
        import_from = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
        variables = os.environ | {"TF_ENABLE_ONEDNN_OPTS": "0", "PYTHONPATH": import_from}
        variables |= self.job.environment | (environment or {})
        return Running(words, self.job.prefix / "log", cwd=self.job.prefix, env=variables)

    def run(self, *prepare, **options):
        return self.start(*prepare, **options).wait()


def _list(listing, hosts):
    staged = listing.with_suffix(".new")
    staged.write_text("".join(f"{host}:1\n" for host in (HOSTS[:hosts] if isinstance(hosts, int) else hosts)))
    staged.replace(listing)


def _once(mark, action, rank):
    if rank in (None, launched_as()[0]) and not mark.exists():
        mark.touch()
        action()


def _offer(listing, hosts):
    _list(listing, hosts() if callable(hosts) else hosts)
    while not join().hosts_have_changed:
        time.sleep(0.05)


def all_but_this_host():
    return [host for host in HOSTS[:2] if host != os.environ["HOROVOD_HOSTNAME"]]


def _on_host(number, action):
    if os.environ["HOROVOD_HOSTNAME"] == HOSTS[number]:
        action()


def on_host(number, action):
    return partial(_on_host, number, action)


def add_words(*words):
    sys.argv.extend(words)


def be_another_release():
    from squad_job import version
    from squad_job.distributed import elastic

    elastic.VERSION = version.VERSION = "0.0.1"


def leave_rank_0_a_step_behind(update):
    """Of three ranks. Rank 2 dies when the allreduce of `update` has ended for it and rank 1, but not for rank 0."""
    from squad_job.training.step import TrainStep

    def before(step, _, this_update, *__):
        if this_update == update and launched_as() == (0, 3):
            summed = step._allreduce

            def failing(sums):
                step._allreduce = summed
                summed(sums)
                summed._cluster.any([False] * 9)  # No other rank makes this call, so it ends only when one has gone.

            step._allreduce = failing

    def after(requests, _, __, this_update, *___):
        if this_update == update and launched_as() == (2, 3):
            time.sleep(1)
            faults.die()
        return requests

    faults.wrap(TrainStep, "__call__", before, after)


def when_loading_the_best(action):
    from squad_job.training import loop

    faults.wrap(loop, "load_saved_weights", after=lambda *_: action())


def when_handing_over(action):
    from squad_job.training import state

    def after(_, cluster, *__):
        if cluster.has_begun_training:
            action()

    faults.wrap(state, "_broadcast_weights", after=after)


def give_each_rank_two_threads():
    from squad_job.runtime import devices

    devices.own_cores = lambda: 2


def offer_and_linger(fleet, hosts):
    fleet.offer(hosts)
    time.sleep(3)  # The launcher looks every second.

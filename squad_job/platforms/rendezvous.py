"""Gives ranks what horovodrun would: a rendezvous server, and the variables that lead to it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from squad_job.errors import InputError
from squad_job.runtime.horovod_library import horovod_install_command


@contextmanager
def rendezvous_server(ranks_by_host: list[int]) -> Iterator[int]:
    """Runs Horovod's rendezvous server, and yields its port."""
    slots = _slots(ranks_by_host)
    from horovod.runner.http.http_server import RendezvousServer

    server = RendezvousServer()
    port = server.start()
    server.init(slots)
    try:
        yield port
    finally:
        server.stop()


def rank_environments(
    ranks_by_host: list[int], host: int, server: tuple[str, int], interface: str
) -> list[dict[str, str]]:
    """Returns the variables that horovodrun would give each of one host's ranks."""
    slots = _slots(ranks_by_host)
    from horovod.runner.gloo_run import create_run_env_vars, create_slot_env_vars

    common = {name: str(value) for name, value in create_run_env_vars(server[0], [interface], server[1]).items()}
    if len(ranks_by_host) == 1:
        del common["NCCL_SOCKET_IFNAME"]
    else:
        common["NCCL_HOSTID"] = f"host{host}"  # NCCL tells hosts apart by their names, which on SageMaker may be alike.
    return [common | create_slot_env_vars(slot) for slot in slots if slot.hostname == f"host{host}"]


def _slots(ranks_by_host: list[int]) -> list[Any]:
    try:
        from horovod.runner.common.util.hosts import HostInfo, get_host_assignments
    except ImportError:
        raise InputError(f"Several ranks need Horovod. Build it:\n  {horovod_install_command()}") from None
    return get_host_assignments(
        [HostInfo(f"host{n}", ranks) for n, ranks in enumerate(ranks_by_host)], sum(ranks_by_host)
    )

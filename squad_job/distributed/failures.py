"""Tells a Horovod op's failure from others, and a lost rank from other causes."""

import re

from squad_job.runtime.launch import launched_as

_HOROVOD_OP = re.compile(
    r"{{(function_)?node [^}]*Horovod|Horovod has (been shut down|not been initialized)|gloo/transport|MPI_\w+ failed"
)
# As Horovod, Gloo and NCCL word it.
_LOST_RANK = re.compile(
    "Horovod has (been shut down|not been initialized)|Connection (closed|reset) by peer|Connection refused|Broken pipe"
    "|Socket closed|No route to host|Timed out waiting|remote process exited|the communicator was aborted"
)
# NCCL reports most lost ranks as a "system error", just as it does a network that is set up wrongly.
_NCCL = re.compile(r"NCCL async error:|\bnccl\w+ failed:")


def collective_failure(error: BaseException) -> str | None:
    """Returns Horovod's message if `error` is from one of its ops. Horovod has no error types, so text is matched."""
    text = str(error).strip()
    if launched_as()[1] == 1 or not (_HOROVOD_OP.search(text) or _NCCL.search(text)):
        return None
    # In a graph, TensorFlow first shows where the op was defined. It also adds the op's name at both ends.
    cause = re.sub(r"(\[\[)?{{.*?}}(\]\])?|\[Op:.*", "", text.rpartition("\n\n")[2])
    return " ".join(cause.split()) or " ".join(text.split())[-300:]


def means_a_lost_rank(cause: str) -> bool:
    return bool(_LOST_RANK.search(cause))


def is_from_nccl(cause: str) -> bool:
    """Returns whether NCCL failed, which may or may not mean a lost rank."""
    return bool(_NCCL.search(cause))

"""The model's files as checkpoints and the output folder hold them, and loading them back."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from squad_job import runtime
from squad_job.files import write_json
from squad_job.model.tensor_files import read_tensors
from squad_job.model.weights import assign_tensors
from squad_job.places import WEIGHTS
from squad_job.training.outputs import RUN_CONFIG


def with_settings(write_model: Callable[[Path], None], settings: dict[str, Any]) -> Callable[[Path], None]:
    def write(folder: Path) -> None:
        write_model(folder)
        write_json(folder / RUN_CONFIG, settings)

    return write


def load_everywhere(model: Any, folder: Path) -> None:
    """Only rank 0 need see the folder."""
    cluster = runtime.start()
    cluster.from_first(lambda: assign_tensors(model, read_tensors([folder / WEIGHTS]), source=str(folder), seed=0))
    cluster.broadcast(model.weights)

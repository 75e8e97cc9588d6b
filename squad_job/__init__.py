"""Fine-tune a question-answering model on one laptop or many GPUs."""

import importlib
from typing import TYPE_CHECKING, Any

from squad_job.config import Config
from squad_job.data.examples import Example
from squad_job.errors import InputError, JobError
from squad_job.runtime.libraries import avoid_triton_crash as _avoid_triton_crash
from squad_job.runtime.libraries import choose_keras as _choose_keras
from squad_job.tracking.base import Callback, RunState
from squad_job.version import VERSION as __version__

if TYPE_CHECKING:
    from squad_job.api import Trainer, load_model, run_squad_and_get_results
    from squad_job.data.documents.collection import Collection
    from squad_job.data.documents.reading import read_document
    from squad_job.data.reading.reader import read_examples
    from squad_job.inference.predictor import Predictor

__all__ = [
    "Callback",
    "Collection",
    "Config",
    "Example",
    "InputError",
    "JobError",
    "Predictor",
    "RunState",
    "Trainer",
    "__version__",
    "load_model",
    "read_document",
    "read_examples",
    "run_squad_and_get_results",
]
# These import TensorFlow or numpy, which --help has no time for.
_ON_USE = {
    "Collection": "squad_job.data.documents.collection",
    "Predictor": "squad_job.inference.predictor",
    "Trainer": "squad_job.api",
    "load_model": "squad_job.api",
    "read_document": "squad_job.data.documents.reading",
    "read_examples": "squad_job.data.reading.reader",
    "run_squad_and_get_results": "squad_job.api",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_USE:
        raise AttributeError(f"module 'squad_job' has no attribute {name!r}")
    if _ON_USE[name] == "squad_job.api":
        _avoid_triton_crash()
    return getattr(importlib.import_module(_ON_USE[name]), name)


_choose_keras()

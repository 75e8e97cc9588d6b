"""Fine-tune a question-answering model on one laptop or many GPUs, with no padding."""

from squad_job.errors import InputError, JobError
from squad_job.job import load_model, run_squad_and_get_results
from squad_job.runtime import choose_keras as _choose_keras

__all__ = ["InputError", "JobError", "load_model", "run_squad_and_get_results"]

_choose_keras()

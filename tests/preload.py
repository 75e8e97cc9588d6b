"""What the process that ranks are forked from has already done, once for all of them. It must run no TensorFlow op."""

import gc
import importlib
import os
import sys

from squad_job import Config
from squad_job.model.kernels.compile_cache import keep_compilations
from squad_job.runtime import libraries
from tests import harness, tiny

# oneDNN generates code for each new shape, which a tiny run never earns back. `make test-slow` turns it on.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
os.environ.setdefault("HOROVOD_CYCLE_TIME", "3")  # A tiny run does little but wait for Horovod's next poll.
if os.environ.get("XLA_FLAGS"):  # The quick tests compile each program once, and keep it until its graph changes.
    keep_compilations(Config(batching="packed"), Config(cache_dir=harness.COMPILED))
libraries.quiet_libraries()
libraries.tune_libraries()
libraries.import_transformers_quickly()
for module in (
    *("horovod.tensorflow", "squad_job.api", "tests.faults"),
    *("squad_job.inference.ensembles.ensemble", "optuna.storages._rdb.storage", "scipy.optimize", "scipy.special"),
    "scipy.cluster.hierarchy",
    *(f"squad_job.methods.{name}" for name in ("badam", "distillation", "lora")),
    *(f"squad_job.tasks.{name}" for name in ("extractive.loss", "generative.task")),
    *(f"squad_job.{name}" for name in ("cli.answering", "model.architectures.bert", "tracking.services.tensorboard")),
    *(f"transformers.models.bert.{name}" for name in ("modeling_tf_bert", "tokenization_bert_fast")),
):
    importlib.import_module(module)
importlib.import_module("squad_job").read_examples(tiny.DEV)  # It loads the formats, and chardet's tables.
sys.modules["squad_job.evaluation.report"]._TEMPLATES.get_template("report.html")
sys.modules["squad_job.runs.card.writing"]._template("model_card.md")
gc.freeze()

"""What the process that ranks are forked from has already imported. It must run no TensorFlow op."""

import importlib

from squad_job import runtime

runtime.quiet_libraries()
runtime.tune_libraries()
for module in ("horovod.tensorflow", "squad_job.trainer", "transformers.models.bert.modeling_tf_bert"):
    importlib.import_module(module)

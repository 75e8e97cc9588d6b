"""Runs the fused kernels' source in Triton's interpreter, in a process of its own, in place of XLA's launch."""

import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import tensorflow as tf

from squad_job.model.kernels.gpu.fused import check, kernels
from tests.harness import ROOT

TRITON = Path(sys.prefix) / "triton"
TRITON_ENVIRONMENT = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(TRITON)])}


class Interpreter:
    """With `mistake`, a pair of texts, the second takes the place of the first in the source."""

    def __init__(self, *mistake):
        command = [sys.executable, "-m", "tests.fused.worker", *mistake]
        environment = os.environ | TRITON_ENVIRONMENT | {"TRITON_INTERPRET": "1"}
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        self._lock, self.products = threading.Lock(), 0

    def launch(self, variant, grid, inputs, outputs, scalars):
        def run(*arrays):
            # A value that the kernel fails to write stays NaN.
            results = [np.full(each.shape, np.nan, each.dtype.as_numpy_dtype) for each in outputs]
            with self._lock:
                pickle.dump((variant, grid, [*arrays, *results], scalars), self._process.stdin)
                self._process.stdin.flush()
                buffers, products = pickle.load(self._process.stdout)
                self.products += products
            return buffers[len(arrays) :]

        results = tf.numpy_function(run, inputs, [each.dtype for each in outputs])
        return [tf.ensure_shape(result, each.shape) for result, each in zip(results, outputs, strict=True)]

    def stand_in(self, set_attribute=setattr):
        """XLA cannot call Python, so the check is not compiled either."""
        set_attribute(kernels, "launch", self.launch)
        set_attribute(check, "jit", lambda function, _: lambda *arrays: function(*map(tf.constant, arrays)))
        return self

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()

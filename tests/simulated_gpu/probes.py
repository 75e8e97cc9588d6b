"""What tests do inside a rank on the simulated GPU, before the job starts."""

import os
import time
from concurrent import futures
from functools import partial
from itertools import product

from squad_job.distributed import joining
from squad_job.runtime.launch import launched_as
from tests import faults
from tests.simulated_gpu import fault


def print_queued_updates():
    """Prints each update's number once both its programs have been launched."""
    from squad_job.methods.base import Trainable
    from squad_job.training.step import TrainStep

    def report(_):
        if begun:
            print(f"rank {launched_as()[0]} queued {begun[-1]}", flush=True)

    begun = []
    faults.wrap(TrainStep, "__call__", lambda _, __, update, *___: begun.append(update))
    faults.wrap(Trainable, "update_model", report)


def hang_at(update):
    """Hangs the device at this update's first launch, once the copies and reads that were asked for have ended.

    Each waits for all that is queued when its thread starts it, so on a busy machine it could wait for the hang.
    """
    from squad_job.training.loader import Loader
    from squad_job.training.step import TrainStep

    def before(step, _, this_update, *__):
        if this_update == update:
            futures.wait([*step._unread, *loaders[0]._ahead.values()])
            fault("hang")()

    loaders = []
    faults.wrap(Loader, "__init__", lambda loader, *_: loaders.append(loader))
    faults.wrap(TrainStep, "__call__", before)


def exit_once_all_are_here():
    joining.join().cluster.confirm_collectives()
    time.sleep(1)  # Another rank may still be in that call.
    os._exit(0)


def broadcast_and_print(action):
    """Rank 0 has ones and rank 1 zeros. After `action`, they broadcast, and rank 1 prints what it is left with."""
    import numpy as np
    import tensorflow as tf

    cluster = joining.start().cluster
    variable = tf.Variable(np.full(1 << 20, cluster.is_rank_zero, np.float32))
    if cluster.is_rank_zero:
        action()
    try:
        cluster.broadcast([variable])
    finally:
        print(f"rank {cluster.rank} has", np.unique(variable.numpy()).tolist(), flush=True)
    exit_once_all_are_here()


def compute_integers_on_the_host():
    """For graphs that XLA does not compile, whose shapes, loops and assertions need true results."""
    from tensorflow.python.framework.func_graph import FuncGraph

    def place(op, *_):
        tensors = [*op.inputs, *op.outputs]
        if op.inputs and all(each.dtype.name in ("int32", "int64", "bool") for each in tensors):
            op._set_device("/CPU:0")
        return op

    faults.wrap(FuncGraph, "_create_op_internal", after=place)


def print_launches():
    """Prints the name of each fused kernel as it is traced."""
    from squad_job.model.kernels.gpu.fused import kernels

    faults.wrap(kernels, "launch", lambda variant, *_: print("launch", variant.name, flush=True))


def launch_every_variant():
    """Compiles and runs both passes of each fused block, with dropout, and prints the kernels' names."""
    import tensorflow as tf

    from squad_job.model.kernels.compiling import jit
    from squad_job.model.kernels.gpu.fused import kernels, variants
    from squad_job.model.kernels.operands import DTYPES
    from tests.model.blocks import CASES, Draw, both_ways

    joining.start()
    faults.wrap(kernels, "launch", lambda variant, *_: print(variant.name))
    for head_dim, width in zip(variants.HEAD_DIMS, variants.WIDTHS, strict=True):
        with tf.device("/CPU:0"):
            draw = Draw(0)
            draw.head_dim, draw.features = head_dim, width
            cases = [CASES[name](draw) for name in ("attend to the near past", "add and normalize", "enter a branch")]
        for case, precision in product(cases, variants.TYPES):
            run = partial(both_ways, kernels.FusedKernels(DTYPES[precision]), case)
            jit(run, "block")(case.inputs)[0].numpy()

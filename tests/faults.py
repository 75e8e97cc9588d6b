"""Things that go wrong inside a rank. Each is applied in the rank's process before the job starts."""

import ctypes
import json
import os
import resource
import signal
import sys
import threading
import time
from functools import partial

from squad_job.runtime.launch import launched_as


def wrap(owner, name, before=None, after=None):
    original = getattr(owner, name)

    def wrapped(*arguments, **options):
        if before:
            before(*arguments)
        result = original(*arguments, **options)
        return after(result, *arguments) if after else result

    setattr(owner, name, wrapped)


def _at_update(update, rank, action):
    from squad_job.runs.checkpoints.saver import Saver
    from squad_job.training.step import TrainStep

    def before(step, batches, this_update, *_):
        if this_update == update:
            for saver in savers:  # So that a test knows which checkpoints there are.
                saver.wait()
            if rank in (None, launched_as()[0]):
                action()

    savers = []
    wrap(Saver, "__init__", lambda saver, *_: savers.append(saver))
    wrap(TrainStep, "__call__", before)


def at_update(update, action, rank=0):
    """Does `action` just before the update that leads to step `update + 1`. The rank None means all."""
    return partial(_at_update, update, rank, action)


def _send(number):
    os.kill(os.getpid(), number)


def send(number):
    return partial(_send, number)


die = send(signal.SIGKILL)


def touch_and_let_it_be_seen(path):
    path.touch()
    time.sleep(1)  # A thread looks for the stop file, several times a second.


def freeze_and_wake_slowly():
    _send(signal.SIGSTOP)
    time.sleep(2)  # The watchdog looks before the next sign of progress.


def hang():
    time.sleep(3600)


def hang_with_the_gil():
    """Takes a lock twice. A sleep would end at the signal that asks for the stacks, and the job might then finish."""
    mutex, lock = ctypes.create_string_buffer(64), ctypes.PyDLL(None).pthread_mutex_lock
    lock(mutex)
    lock(mutex)


def raise_an_error():
    raise ZeroDivisionError("the first cause")


def sum_unequal_shapes():
    import tensorflow as tf

    from squad_job.distributed.joining import join

    join().cluster.sum(tf.zeros([3 + launched_as()[0]]))


def _in_evaluation(action, *, of_the_start):
    from squad_job.inference.tf_runner import TensorFlowRunner
    from squad_job.training.step import TrainStep

    updates = []
    wrap(TrainStep, "__call__", lambda *_: updates.append(1))
    wrap(TensorFlowRunner, "batcher_for", lambda *_: action() if bool(updates) != of_the_start else None)


def in_evaluation(action):
    return partial(_in_evaluation, action, of_the_start=False)


def while_scoring_the_start(action):
    return partial(_in_evaluation, action, of_the_start=True)


def _in_export(action):
    from squad_job.training import publishing

    wrap(publishing, "model_card", lambda *_: action())


def in_export(action):
    return partial(_in_export, action)


def _in_save(step, action):
    from squad_job.runs.checkpoints import saver

    wrap(saver, "write_tensors", lambda path, _: f"step{step}.ckpt" in path.parent.name and action())


def in_save(step, action):
    """Does `action` half way through the checkpoint of `step`."""
    return partial(_in_save, step, action)


def _before_save(step, action):
    from squad_job.runs.checkpoints.folder import CheckpointFolder

    wrap(CheckpointFolder, "write", lambda _, this_step, __: this_step == step and action())


def before_save(step, action):
    return partial(_before_save, step, action)


def fill_the_disk():
    """From now on the kernel refuses to let any file grow large, as a full disk does."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, resource.RLIM_INFINITY))


def cap_memory():
    with open("/proc/self/statm") as file:  # noqa: PTH123
        in_use = int(file.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + (8 << 30), resource.RLIM_INFINITY))


def start_from_other_weights():
    from squad_job.inference import weights

    def shift(model, *_):
        for variable in model.variables:
            variable.assign_add(variable * 0.1 * launched_as()[0])
        return model

    wrap(weights, "build_model", after=shift)


def print_final_weights():
    from squad_job.training.loop import Loop

    wrap(Loop, "score_final_model", lambda loop: print("weights", loop._step.trainable.model.digest(), flush=True))


def overflow_rank_1_at_update_3():
    """Makes one of rank 1's gradients overflow in fp16."""
    import tensorflow as tf

    from squad_job.data.order import dropout_keys
    from squad_job.training.step import TrainStep

    def overflow(sums, step, sources, batch, keys, *others):
        of_update_3 = tf.reduce_any(keys[0, 0] == dropout_keys(3, global_batch=8, seed=42)[:, 0])
        hit = of_update_3 & (launched_as()[0] == 1)
        too_large = tf.cast(tf.cast(tf.where(hit, 1e6, 0.0), tf.float16), tf.float32)
        return [*sums[:-1], sums[-1] + too_large]

    wrap(TrainStep, "_totals_and_gradients", after=overflow)


def slow_download_and_callback():
    from squad_job import working_model
    from squad_job.tracking.builtin import JsonlTracker

    wrap(working_model, "find_model", lambda *_: time.sleep(2))
    wrap(JsonlTracker, "on_train_begin", lambda *_: time.sleep(2))


def print_waits():
    """Before each update, prints what the loop's own thread has done since the last that could hold a device up."""
    from tensorflow.python.framework.ops import _EagerTensorBase

    from squad_job.distributed.cluster import Cluster
    from squad_job.training.step import TrainStep

    def note(what):
        if threading.current_thread() is threading.main_thread():
            done.append(what)

    def flush(*_):
        print("waits", json.dumps(done), flush=True)
        done.clear()

    done = []
    wrap(_EagerTensorBase, "_numpy", lambda _: note("read"))
    wrap(Cluster, "gather", lambda *_: note("gather"))
    wrap(os, "stat", lambda *_: note("disk"))
    sys.addaudithook(lambda event, arguments: event == "open" and "squad" in str(arguments[0]) and note("disk"))
    wrap(TrainStep, "__call__", flush)


def require_windows_to_share_rows():
    """Windows that each fill a row would be `packed` in name only."""
    from squad_job.training.step import TrainStep

    def check(step, rank_batch, *_):
        assert any(len(set(row) - {0}) > 1 for batch in rank_batch.batches for row in batch.segments)

    wrap(TrainStep, "__call__", check)


def let_windows_see_each_other():
    from squad_job.cli.self_test import self_test  # noqa: F401  (It keeps the true MASKED.)
    from squad_job.model.kernels.gpu import attention

    attention.MASKED = 0.0


def _see_one_gpu(variables):
    import tensorflow as tf

    del os.environ["CUDA_VISIBLE_DEVICES"]
    os.environ.update(variables)
    gpus = [tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")]
    tf.config.get_visible_devices = tf.config.list_physical_devices = lambda kind: gpus
    tf.config.set_visible_devices = tf.config.experimental.set_memory_growth = lambda *_: None


def see_one_gpu(variables):
    return partial(_see_one_gpu, variables)


def steer_from_rank_1():
    from squad_job import Callback
    from squad_job.training.callbacks import Callbacks

    class Steering(Callback):
        def on_step_end(self, run):
            if run.rank == 1:
                {2: run.request_save, 3: run.request_evaluation, 5: run.request_stop}.get(run.step, int)()

        def on_train_end(self, run):
            print("ended at", run.step, flush=True)

    original = Callbacks.__init__
    Callbacks.__init__ = lambda self, trackers, own: original(self, trackers, [Steering()] * launched_as()[0])


def print_determinism():
    from tensorflow.python.framework.config import is_op_determinism_enabled

    from squad_job.training.loop import Loop

    wrap(Loop, "score_final_model", lambda _: print("deterministic", is_op_determinism_enabled(), flush=True))


def print_names(folder, pattern):
    print("names", sorted(path.name for path in folder.glob(pattern)), flush=True)


def _dump_xla_to(folder):
    os.environ.pop("TF_XLA_FLAGS", None)  # A program from the tests' cache would not be dumped.
    os.environ["XLA_FLAGS"] += f" --xla_dump_to={folder / str(launched_as()[0])}"


def dump_xla_to(folder):
    return partial(_dump_xla_to, folder)


def use_an_op_that_xla_lacks():
    import tensorflow as tf

    from squad_job.tasks.extractive.loss import SpanObjective

    def through_python(totals, *_):
        return tf.ensure_shape(tf.py_function(tf.identity, [totals], tf.float32), totals.shape)

    wrap(SpanObjective, "totals", after=through_python)


def learn_nothing():
    from squad_job.training.schedule import Schedule

    wrap(Schedule, "rate", after=lambda *_: 0.0)


def make_the_vectors_short():
    from squad_job.training import sums

    sums._SMALL, sums._LONGEST_VECTOR = 100, 3000
    wrap(sums.SumsLayout, "__init__", after=lambda _, layout, *__: print("vectors", len(layout.specs), flush=True))


def overlap_the_allreduce():
    """Has a tiny model's pass cut into parts, as a large one's is on GPUs. It prints their number."""
    from squad_job.model.kernels import parts
    from squad_job.model.kernels.execution import Execution
    from squad_job.training import sums

    def counted(cut, *_):
        print("parts", len(cut), flush=True)
        return cut

    sums._SMALL, sums._OVERLAPPED_VECTOR, sums._MOST_OVERLAPPED = 100, 1, 4
    Execution.can_overlap = property(lambda execution: execution.compiles_each_shape)
    wrap(parts, "_cut", after=counted)

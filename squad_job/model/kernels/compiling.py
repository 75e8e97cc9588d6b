"""Traces a run's graphs, and compiles them in parallel while Python goes on with other work."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from functools import partial
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from squad_job.errors import JobError
from squad_job.model.kernels.transfer import Layout, Staged, as_tensors
from squad_job.runtime import devices, watchdog


class Graph:
    """A `tf.function`. With no signature, it is traced for each shape."""

    def __init__(self, function: Callable[..., Any], signature: Sequence[Any] | None, *, optimised: bool) -> None:
        self._function = tf.function(function, input_signature=signature, autograph=False)
        self._by_shape, self._traces = signature is None, dict[Any, Any]()
        self._options = None
        if not optimised:  # Keep only the pass that removes unused nodes, which would keep tensors alive.
            config = context.context().config
            config.graph_options.rewrite_options.optimizers.append("dependency")
            config.graph_options.rewrite_options.meta_optimizer_iterations = 1
            self._options = context.FunctionCallOptions(config_proto=config)

    def __call__(self, *arguments: Any) -> Any:
        trace = self.trace(*arguments)
        with self._grappler_options():
            return trace(*as_tensors(arguments))

    def trace(self, *arguments: Any) -> Any:
        """Returns the trace, from our own cache: `tf.function`'s hashes every variable, which takes milliseconds."""
        key = tuple(tuple(each.shape) for each in tf.nest.flatten(arguments)) if self._by_shape else None
        if key not in self._traces:
            with self._grappler_options():
                self._traces[key] = self._function.get_concrete_function(*arguments)
        return self._traces[key]

    @contextmanager
    def _grappler_options(self) -> Iterator[None]:
        """Applies the optimizer options to this thread only. The public switch would affect the caller's graphs."""
        current = context.context()
        usual = current.function_call_options
        current.function_call_options = self._options or usual
        try:
            yield
        finally:
            current.function_call_options = usual


class Program:
    """A function that XLA compiles whole. It must contain no collective, which would hang inside XLA.

    Its first argument may be a `Staged`, which is unpacked into the function's first arguments, and it is then compiled
    once for each `Layout`. Any other arguments are tensors on the device, whose shapes must never change.
    """

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self._name = function, name
        self._traces: dict[Layout | None, Any] = {}
        self._tracing = threading.Lock()  # Two threads would each make a program, and compile it.

    def __call__(self, *arguments: Any) -> Any:
        # A `tf.function` around it would handle each variable a second time, which doubles the host's work. The
        # trace's own `__call__` would check each argument in Python.
        trace = self.trace(*arguments)
        return trace.inference_fn.call_preflattened(tf.nest.flatten(self.tensors(*arguments)) + trace.captured_inputs)

    def trace(self, *arguments: Any) -> Any:
        layout = arguments[0].layout if isinstance(arguments[0], Staged) else None
        with self._tracing:
            if layout not in self._traces:
                self._traces[layout] = self.jitted(*arguments).get_concrete_function(*self.tensors(*arguments))
        return self._traces[layout]

    def jitted(self, *arguments: Any) -> Any:
        """Returns the `tf.function` that takes these arguments' `tensors`."""
        if isinstance(arguments[0], Staged):
            unpack = arguments[0].layout.unpack
            return jit(lambda words, *others: self._function(*unpack(words), *others), self._name)
        return jit(self._function, self._name)

    @staticmethod
    def tensors(*arguments: Any) -> tuple[Any, ...]:  # with a leading `Staged` replaced by its device buffer
        return (arguments[0].words, *arguments[1:]) if isinstance(arguments[0], Staged) else arguments


def jit(function: Callable[..., Any], name: str) -> Any:
    devices.wake_xla()
    return tf.function(named(function, name), jit_compile=True, autograph=False)


def named(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Gives a function the name that profiles and the compiler's messages will show."""

    def renamed(*arguments: Any) -> Any:
        return function(*arguments)

    renamed.__name__ = name
    return renamed


class Compilations:
    """Compiles graphs on background threads. Each is run once, as TensorFlow caches a compilation only if it runs."""

    def __init__(self, *, xla: bool) -> None:
        self._xla = xla
        self._queued_runs: list[Callable[[], None]] = []  # Each calls one graph once, which compiles it.
        self._run_by_future: dict[futures.Future[Any], Callable[[], Any]] = {}  # started runs, kept for a retry

    def add(self, graph: Callable[..., Any], *arguments: Any, then: Callable[[], None] = lambda: None) -> None:
        """Queues a graph's first run. It is traced on this thread, as tracing patches a stock model's layers."""
        if isinstance(graph, Graph | Program):  # Otherwise it runs eagerly.
            graph.trace(*arguments)
            self._queued_runs.append(partial(self._run, graph, arguments, then))
            watchdog.progress()

    def start(self) -> None:
        """Starts the queued runs. Trace everything first: other threads would change op names, and so cache keys."""
        threads = futures.ThreadPoolExecutor(len(self._queued_runs) or 1, "compiling")
        self._run_by_future |= {threads.submit(run): run for run in self._queued_runs}
        self._queued_runs = []
        threads.shutdown(wait=False)

    def wait(self) -> None:
        """Finishes every queued compilation and raises any error. One that ran out of memory is retried alone."""
        self.start()
        self.close()
        started, self._run_by_future = self._run_by_future, {}
        for future, run in started.items():
            if isinstance(future.exception(), tf.errors.ResourceExhaustedError):
                run()  # The device may have enough memory for one at a time.
            else:
                future.result()

    def close(self) -> None:
        """Waits for the runs that have started, and ignores their errors."""
        for _ in futures.as_completed(self._run_by_future):
            watchdog.progress()

    def _run(self, graph: Graph | Program, arguments: tuple[Any, ...], then: Callable[[], None]) -> None:
        try:
            if isinstance(results := graph(*arguments), Iterator):  # A `ProgramInParts` runs only as it is read.
                deque(results, maxlen=0)
        except tf.errors.OpError as error:
            if isinstance(error, tf.errors.ResourceExhaustedError) or not self._xla:
                raise
            raise JobError(
                "The model failed as it was compiled and first run. If XLA is the cause, --skip_xla does without it, "
                f"and --overwrite_cache without the programs that earlier runs kept. TensorFlow says:\n{error.message}"
            ) from None
        then()

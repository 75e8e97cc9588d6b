"""Hand-written gradients that go when their graph goes, and gradients that compute their forward pass again."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.record import should_record_backprop
from tensorflow.python.framework.ops import _gradient_registry

WithGradient = tuple[tf.Tensor, Callable[..., Any]]


def custom_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    """`tf.custom_gradient` registers each gradient for good, and with it the whole graph and the run's variables."""

    def call(*arguments: Any) -> Any:
        outputs = tf.custom_gradient(function)(*arguments)
        if not tf.executing_eagerly():
            _tie_to_graph(tf.nest.flatten(outputs)[0].op)
        return outputs

    return call


def _tie_to_graph(op: tf.Operation) -> None:
    name, registered = op.get_attr("_gradient_op_type").decode(), _gradient_registry._registry
    op._own_gradient = gradient = registered[name]["type"]
    registered[name]["type"] = weakref.proxy(gradient, lambda _: registered.pop(name))


def gradients_of(function: Callable[..., Any], inputs: Sequence[Any], d_outputs: Any) -> list[Any]:
    """Runs `function(*inputs)`, and takes its outputs' gradients back to each input."""
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(inputs)
        outputs = tf.nest.flatten(function(*inputs))
    return tape.gradient(outputs, inputs, tf.nest.flatten(d_outputs), unconnected_gradients="zero")


def called_with(function: Callable[..., Any], inputs: Any, fixed: dict[str, Any], *tensors: tf.Tensor) -> Any:
    """`function(*inputs, **fixed)`, in which `tensors` take the places of those in the nest `inputs`."""
    taken = iter(tensors)
    return function(*tf.nest.map_structure(lambda each: next(taken) if tf.is_tensor(each) else each, inputs), **fixed)


def frozen_among(nest: Any) -> tuple[bool, ...]:
    """For each tensor, whether no tape wants its gradient."""
    return tuple(not should_record_backprop([each]) for each in tensors_in(nest))


def freezing(function: Callable[..., Any], frozen: Sequence[bool], /, *inputs: Any, **fixed: Any) -> Any:
    """`function(*inputs, **fixed)`. Left to itself, a traced function computes the gradient of every input."""
    pairs = zip(tensors_in(inputs), frozen, strict=True)
    return called_with(function, inputs, fixed, *(tf.stop_gradient(each) if stop else each for each, stop in pairs))


def tensors_in(nest: Any) -> list[tf.Tensor]:
    return list(filter(tf.is_tensor, tf.nest.flatten(nest)))

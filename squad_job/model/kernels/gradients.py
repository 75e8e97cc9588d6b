"""Helpers for custom gradients, for recomputing a forward pass, and for leaving frozen inputs without gradients."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.record import should_record_backprop
from tensorflow.python.framework.ops import _gradient_registry

WithGradient = tuple[tf.Tensor, Callable[..., Any]]


def custom_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    """Works as `tf.custom_gradient`, but without its leak: that keeps each gradient, graph and variable for ever."""

    def call(*arguments: Any) -> Any:
        outputs = tf.custom_gradient(function)(*arguments)
        if not tf.executing_eagerly():
            _tie_to_graph(tf.nest.flatten(outputs)[0].op)
        return outputs

    return call


def _tie_to_graph(op: tf.Operation) -> None:
    """Makes the op own its gradient function. TensorFlow's global registry keeps only a weak reference."""
    name, registered = op.get_attr("_gradient_op_type").decode(), _gradient_registry._registry
    op._own_gradient = gradient = registered[name]["type"]
    registered[name]["type"] = weakref.proxy(gradient, lambda _: registered.pop(name))


def gradients_of(function: Callable[..., Any], inputs: Sequence[Any], d_outputs: Any) -> list[Any]:
    """Runs `function(*inputs)`, and backpropagates `d_outputs` to each input."""
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(inputs)
        outputs = tf.nest.flatten(function(*inputs))
    return tape.gradient(outputs, inputs, tf.nest.flatten(d_outputs), unconnected_gradients="zero")


def called_with(function: Callable[..., Any], inputs: Any, fixed: dict[str, Any], *tensors: tf.Tensor) -> Any:
    """Calls `function(*inputs, **fixed)`, with `tensors` in place of the tensors in the nest `inputs`."""
    taken = iter(tensors)
    return function(*tf.nest.map_structure(lambda each: next(taken) if tf.is_tensor(each) else each, inputs), **fixed)


def frozen_among(nest: Any) -> tuple[bool, ...]:
    """Returns, for each tensor in the nest, whether no tape needs its gradient."""
    return tuple(not should_record_backprop([each]) for each in tensors_in(nest))


def freezing(function: Callable[..., Any], frozen: Sequence[bool], /, *inputs: Any, **fixed: Any) -> Any:
    """Calls `function` with gradients stopped at the frozen inputs. A traced function would compute them all."""
    pairs = zip(tensors_in(inputs), frozen, strict=True)
    return called_with(function, inputs, fixed, *(tf.stop_gradient(each) if stop else each for each, stop in pairs))


def tensors_in(nest: Any) -> list[tf.Tensor]:
    return list(filter(tf.is_tensor, tf.nest.flatten(nest)))

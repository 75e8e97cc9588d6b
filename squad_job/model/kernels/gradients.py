"""Hand-written gradients that go when their graph goes."""

import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.framework.ops import _gradient_registry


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

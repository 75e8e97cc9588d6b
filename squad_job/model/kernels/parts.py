"""Splits a program into one part for each result, so that a result can be allreduced while the next is computed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from squad_job.model.kernels.compiling import Program
from squad_job.model.kernels.transfer import Layout, Staged

BATCH = "batch"  # the name of the staged arguments, which every part takes
_SMALL = 1 << 16  # elements
_IDENTITIES = ("Identity", "IdentityN", "StopGradient", "EnsureShape")
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_WITHOUT_EFFECTS = (*_CALLS, "ReadVariableOp", "ResourceGather", "VariableShape", "XlaCallModule")  # but stateful
Ops = dict[tf.Operation, list[tf.Tensor]]  # in the graph's order, each with its inputs


@dataclass(frozen=True)
class Part:
    program: Program
    specs: list[tf.TensorSpec]  # of its arguments
    takes: dict[str, bool]  # each argument's name, and whether no later part needs it
    gives: list[str]  # the names of the intermediate tensors that it returns after its result


class ProgramInParts(Program):
    """A program that takes one `Staged` and returns a list. Calling it launches each part as its result is asked for.

    The function is traced whole, and each part has the ops that its result needs and no earlier one did. So neither
    the model nor its gradient knows of the cuts. A function that cannot be cut runs whole.
    """

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        super().__init__(function, name)
        self._parts: dict[Layout, list[Part]] = {}

    def __call__(self, *arguments: Any) -> Iterator[tf.Tensor]:
        (staged,) = arguments
        if not (parts := self.parts(staged)):
            return iter(super().__call__(staged))
        live = {BATCH: staged.words}

        def launch(part: Part) -> tf.Tensor:
            taken = [live.pop(name) if is_last_use else live[name] for name, is_last_use in part.takes.items()]
            result, *others = part.program(*taken)
            live.update(zip(part.gives, others, strict=True))
            return result

        return map(launch, parts)

    def trace(self, *arguments: Any) -> Any:
        whole, layout = super().trace(*arguments), arguments[0].layout
        if layout not in self._parts:
            self._parts[layout] = _cut(whole.graph, self._name)
        return whole

    def parts(self, staged: Staged) -> list[Part]:
        self.trace(staged)
        return self._parts[staged.layout]


@dataclass(frozen=True)
class _Parcel:
    """Intermediate tensors that one part passes to later ones as a single buffer.

    Each argument of a program costs the host time, and TensorFlow would keep one of int32 on the host.
    """

    name: str
    tensors: Sequence[tf.Tensor]
    is_packed: bool = False  # They lie end to end, as uint32. Otherwise there is just one.

    @property
    def spec(self) -> tf.TensorSpec:
        if self.is_packed:
            return tf.TensorSpec([sum(each.shape.num_elements() for each in self.tensors)], tf.uint32)
        return tf.TensorSpec(self.tensors[0].shape, self.tensors[0].dtype)

    def packed(self, values: Mapping[str, tf.Tensor]) -> tf.Tensor:
        if not self.is_packed:
            return values[self.tensors[0].name]
        return tf.concat([tf.bitcast(tf.reshape(values[each.name], [-1]), tf.uint32) for each in self.tensors], 0)

    def unpacked(self, buffer: tf.Tensor) -> dict[str, tf.Tensor]:
        if not self.is_packed:
            return {self.tensors[0].name: buffer}
        pieces = zip(self.tensors, tf.split(buffer, [each.shape.num_elements() for each in self.tensors]), strict=True)
        return {each.name: tf.reshape(tf.bitcast(piece, each.dtype), each.shape) for each, piece in pieces}


def _cut(graph: Any, name: str) -> list[Part]:
    """Cuts a graph into a program for each output. Returns [] if it has side effects or intermediates of unknown size.

    Only a caller's own loss has those. Parts would lose its variable updates, or each draw different random numbers.
    """
    ops = _ops_by_result(graph)
    needs = [{each.name for inputs in part.values() for each in inputs if each.op not in part} for part in ops]
    handed_on = map(graph.get_tensor_by_name, set[str]().union(*needs))
    if _has_effects(graph) or not all(each.shape.is_fully_defined() for each in handed_on):
        return []
    gives = [_parcels(part, set[str]().union(*needs[number + 1 :])) for number, part in enumerate(ops)]
    batch, parcels = _Parcel(BATCH, graph.inputs[:1]), [parcel for given in gives for parcel in given]
    takes = [[batch, *(each for each in parcels if any(x.name in names for x in each.tensors))] for names in needs]
    parts = []
    for number, result in enumerate(graph.outputs):
        program = Program(_part(graph, ops[number], takes[number], result, gives[number]), f"{name}_{number}")
        specs, later = [each.spec for each in takes[number]], {each.name for own in takes[number + 1 :] for each in own}
        program.trace(*specs)
        is_last_use = {each.name: each.name not in later for each in takes[number]}
        parts.append(Part(program, specs, is_last_use, [each.name for each in gives[number]]))
    return parts


def _has_effects(graph: Any) -> bool:
    graphs = [graph, *(function.graph for function in graph._functions.values())]
    return any(op._is_stateful and op.type not in _WITHOUT_EFFECTS for each in graphs for op in each.get_operations())


def _ops_by_result(graph: Any) -> list[Ops]:
    """Returns each part's ops. Variable reads, and ops that depend only on the batch, are repeated where needed."""
    origins = _origins(graph)
    ops = {op: [origins[each.name] for each in op.inputs] for op in graph.get_operations() if op.type != "Placeholder"}
    unrepeated: set[tf.Operation] = set()  # These depend on weights, so only one part runs each.
    for op, inputs in ops.items():
        if any(each.op in unrepeated or each.op.type == "ReadVariableOp" for each in inputs):
            unrepeated.add(op)
    done: set[tf.Operation] = set()  # those of them that an earlier part runs
    parts = []
    for result in graph.outputs:
        needed = {result.op}
        for op in reversed(ops):
            if op in needed and op not in done:
                needed.update(each.op for each in ops[op])
        parts.append({op: inputs for op, inputs in ops.items() if op in needed and op not in done})
        done |= needed & unrepeated
    return parts


def _origins(graph: Any) -> dict[str, tf.Tensor]:
    """Maps each tensor's name to the earliest tensor that it aliases, through identities and function calls.

    A layer returns all that its gradient needs, its own inputs too. Passed on as they are, those would be copied.
    """
    origins: dict[str, tf.Tensor] = {}
    inner_origins: dict[Any, dict[str, tf.Tensor]] = {}
    for op in graph.get_operations():
        inputs = [origins[each.name] for each in op.inputs]
        aliased = inputs if op.type in _IDENTITIES else op.outputs
        if op.type in _CALLS:
            called = graph._get_function(op.get_attr("f").name).graph
            if called not in inner_origins:
                inner_origins[called] = _origins(called)
            outer = {inner.name: given for inner, given in zip(called.inputs, inputs, strict=True)}
            pairs = zip(called.outputs, op.outputs, strict=False)  # Taking its gradient may have added outputs.
            aliased = [outer.setdefault(inner_origins[called][inner.name].name, output) for inner, output in pairs]
        origins.update(zip((each.name for each in op.outputs), aliased, strict=True))
    return origins


def _parcels(ops: Ops, wanted: set[str]) -> list[_Parcel]:
    """Groups the `wanted` outputs of these ops into parcels: one for each large tensor, and one for all the small."""

    def is_small(tensor: tf.Tensor) -> bool:
        return tensor.dtype == tf.int32 or (tensor.dtype.size == 4 and tensor.shape.num_elements() < _SMALL)

    tensors = [each for op in ops for each in op.outputs if each.name in wanted]
    parcels = [_Parcel(each.name, [each]) for each in tensors if not is_small(each)]
    small = list(filter(is_small, tensors))
    return parcels + ([_Parcel(small[0].name, small, is_packed=True)] if small else [])


def _part(graph: Any, ops: Ops, takes: list[_Parcel], result: tf.Tensor, gives: list[_Parcel]) -> Callable[..., Any]:
    """Returns a function that copies these ops into the graph that is being traced."""

    def run(*buffers: tf.Tensor) -> list[tf.Tensor]:
        new_graph = tf.compat.v1.get_default_graph()
        for function in graph._functions.values():  # the layers
            new_graph._add_function_recursive(function)
        values = {inner.name: outer for outer, inner in graph.captures}
        for parcel, buffer in zip(takes, buffers, strict=True):
            values |= parcel.unpacked(buffer)
        for op, inputs in ops.items():
            attributes = {name: value for name, value in op.node_def.attr.items() if name != "_class"}  # colocation
            given, types = [values[each.name] for each in inputs], [each.dtype for each in op.outputs]
            copy = new_graph._create_op_internal(op.type, given, types, attrs=attributes)
            for old, new in zip(op.outputs, copy.outputs, strict=True):
                new.set_shape(old.shape)
                values[old.name] = new
        return [values[result.name], *(parcel.packed(values) for parcel in gives)]

    return run

"""Launches a Triton kernel from inside an XLA program."""

from collections.abc import Iterable, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from squad_job.model.kernels.gpu.fused.variants import Variant, built

Scalar = int | float
_TYPES = {tf.bfloat16: "bf16", tf.float16: "f16", tf.float32: "f32", tf.uint32: "ui32"}
_CALL_MODULE_VERSION = 9
_STAGES = 2  # A loop loads its next block while it computes with this one.


def launch(
    variant: Variant,
    grid: tuple[int, int],
    inputs: Sequence[tf.Tensor],
    outputs: Sequence[tf.TensorSpec],
    scalars: Sequence[Scalar],
) -> list[tf.Tensor]:
    """Runs the kernel once for each point of the grid. Its arguments are the inputs, the outputs and the scalars."""
    kernel = _with_constants(variant, [*inputs, *outputs], scalars).replace('"', r"\22").replace("\n", r"\0A")
    parameters = ", ".join(f"%input{n}: {_tensor_type(each)}" for n, each in enumerate(inputs))
    module = f"""
    func.func public @main({parameters}) -> ({_listed(map(_tensor_type, outputs))}) {{
      %results:{len(outputs)} = stablehlo.custom_call @__gpu$xla.gpu.triton(
          {_listed(f"%input{n}" for n in range(len(inputs)))}) {{
        api_version = 4 : i32,
        backend_config = {{
          name = "{variant.name}", ir = "{kernel}", debug = false,
          grid_x = {grid[0]} : i32, grid_y = {grid[1]} : i32, grid_z = 1 : i32,
          num_stages = {_STAGES} : i32, num_warps = {variant.warps} : i32}},
        operand_layouts = [{_listed(map(_row_major, inputs))}],
        result_layouts = [{_listed(map(_row_major, outputs))}]
      }} : ({_listed(map(_tensor_type, inputs))}) -> ({_listed(map(_tensor_type, outputs))})
      return {_listed(f"%results#{n}" for n in range(len(outputs)))} : {_listed(map(_tensor_type, outputs))}
    }}"""
    results = xla.call_module(
        inputs,
        version=_CALL_MODULE_VERSION,
        module=module.encode(),
        Tout=[each.dtype for each in outputs],
        Sout=[each.shape for each in outputs],
        platforms=["CUDA"],
        disabled_checks=[xla.call_module_disable_check_platform()],  # A host with no GPU may export the program.
    )
    return list(results)


def _with_constants(variant: Variant, buffers: Sequence[tf.Tensor | tf.TensorSpec], scalars: Sequence[Scalar]) -> str:
    """Returns the variant's IR, with an entry that takes only buffers, as XLA requires, and fixes the scalars.

    Triton then knows the strides, and can load 16 bytes at once.
    """
    pointers = {f"%buffer{n}": f"!tt.ptr<{_TYPES[each.dtype].removeprefix('u')}>" for n, each in enumerate(buffers)}
    constants = {f"%scalar{n}": "f32" if isinstance(each, float) else "i32" for n, each in enumerate(scalars)}
    values = (hex(np.float32(each).view(np.uint32)) if isinstance(each, float) else int(each) for each in scalars)
    arguments = pointers | constants
    entry = [
        f"tt.func public @{variant.name}(",
        _listed(f"{name}: {kind} {{tt.divisibility = 16 : i32}}" for name, kind in pointers.items()),
        ") {",
        *(
            f"{name} = arith.constant {value} : {constants[name]}"
            for name, value in zip(constants, values, strict=True)
        ),
        f"tt.call @{variant.kernel}({_listed(arguments)}) : ({_listed(arguments.values())}) -> ()",
        "tt.return }",
        "tt.func private",
    ]
    return built()[variant.name].replace("tt.func public", "\n".join(entry))


def _tensor_type(tensor: tf.Tensor | tf.TensorSpec) -> str:
    return f"tensor<{''.join(f'{size}x' for size in tensor.shape)}{_TYPES[tensor.dtype]}>"


def _row_major(tensor: tf.Tensor | tf.TensorSpec) -> str:
    return f"dense<{list(reversed(range(tensor.shape.rank)))}> : tensor<{tensor.shape.rank}xindex>"


def _listed(items: Iterable[str]) -> str:
    return ", ".join(items)

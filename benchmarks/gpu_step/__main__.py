"""Writes the compiled parts of one bf16 `packed` update to --out, with the check that runs them on any GPU machine.

OUT/SHAPE-PART.hlo, OUT/update.hlo  the programs. A pass has several parts only if it is cut to overlap the allreduce.
OUT/epoch.json                      how often an epoch takes each shape, with its real tokens and some batches' lengths
OUT/check.py, OUT/check/            the check, and some real batches
OUT/reference/                      with --reference: the padded reference recipe as one program, if the model has one
"""

import argparse
import os
import shutil
from collections import defaultdict
from pathlib import Path
from typing import Any

from squad_job.runtime import libraries

libraries.quiet_libraries()

import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402
from tensorflow.compiler.xla.service.hlo_pb2 import HloModuleProto  # noqa: E402
from transformers import TFAutoModelForQuestionAnswering  # noqa: E402

from benchmarks.speed import reference  # noqa: E402
from benchmarks.speed.ours import plan_step  # noqa: E402
from benchmarks.speed.workload import prepare_windows  # noqa: E402
from squad_job.config import Config  # noqa: E402
from squad_job.config.paths import prefix_of  # noqa: E402
from squad_job.data.order import Stream  # noqa: E402
from squad_job.data.reading.datasets import named_file  # noqa: E402
from squad_job.model.kernels.gpu.fused import verdicts  # noqa: E402
from squad_job.model.kernels.parts import BATCH, ProgramInParts  # noqa: E402
from squad_job.model.model_types import has_stock_class  # noqa: E402
from squad_job.model.weights import Weight  # noqa: E402
from squad_job.runtime.files import write_json  # noqa: E402
from squad_job.runtime.gpus import with_gpu_flags  # noqa: E402
from squad_job.training.loader import Loader, RankBatch  # noqa: E402
from squad_job.training.step import TrainStep  # noqa: E402

_CHECKED_UPDATES = 50  # as many as transformers groups by length at once
_COUNTED_BATCHES = 300  # of each shape, over which the model averages the blocks that attention visits


def export(program: Any, arguments: Any, path: Path, variables: list[Weight]) -> dict[str, Any]:
    """Returns the variables that the program takes after its arguments, and those that it gives back changed."""
    arguments = tf.nest.map_structure(tf.convert_to_tensor, arguments)
    serialized = program.experimental_get_compiler_ir(*arguments)("hlo_serialized")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(serialized)
    names = {weight.variable.handle.ref(): weight.name for weight in variables}
    taken = [names.get(handle.ref()) for handle in program.get_concrete_function(*arguments).captured_inputs]
    module = HloModuleProto.FromString(serialized)
    first = sum(each.shape.num_elements() > 0 for each in tf.nest.flatten(arguments))  # An empty one is left out.
    assert len(module.host_program_shape.parameters) == first + len(taken), "XLA took an argument for a constant."
    aliases = sorted(module.input_output_alias.entries, key=lambda entry: list(entry.output_shape_index))
    return {"takes": taken, "changes": [taken[entry.parameter_number - first] for entry in aliases]}


def shape_name(batch: Any) -> str:
    return "x".join(map(str, batch.ids.shape))


def export_pass(step: TrainStep, inputs: Any, out: Path, variables: list[Weight]) -> list[dict[str, Any]]:
    """Exports the gradients' program for one shape, or its parts, which hand tensors on by their names."""
    shape, (staged,), whole = shape_name(inputs[0][0][0]), step.execution.stage(*inputs), step.gradients_program(0, 1)
    if not isinstance(whole, ProgramInParts):
        file = f"{shape}-0.hlo"
        facts = export(whole.jitted(staged), [staged.words], out / file, variables)
        return [{"file": file, "reads": [BATCH], "hands_on": []} | facts]
    parts = []
    for number, part in enumerate(whole.parts(staged)):
        file, zeros = f"{shape}-{number}.hlo", [tf.zeros(spec.shape, spec.dtype) for spec in part.specs]
        facts = export(part.program.jitted(*zeros), zeros, out / file, variables)
        parts.append({"file": file, "reads": list(part.takes), "hands_on": part.gives} | facts)
    return parts


def describe_epoch(shares: list[RankBatch], ranks: int) -> dict[str, Any]:
    lengths = defaultdict(list)
    for batch in (batch for share in shares for batch in share.batches):
        lengths[shape_name(batch)].append(batch.lengths.tolist())
    shapes = {
        shape: {"passes": len(own), "tokens": float(np.sum(own) / len(own)), "lengths": own[:_COUNTED_BATCHES]}
        for shape, own in lengths.items()
    }
    return {"updates": len(shares), "tokens": sum(share.global_tokens for share in shares) / ranks, "shapes": shapes}


def export_step(step: TrainStep, shares: list[RankBatch], out: Path) -> None:
    weights = step.trainable.model.weights
    state = [Weight(f"state.{number}", variable) for number, variable in enumerate(step.variables())]
    variables = [*weights, *state]
    programs = {shape_name(each[0][0][0]): export_pass(step, each, out, variables) for each in step.example_inputs()}
    sums = step.layout.without_gradients(tf.zeros([1]))
    inputs = (sums, step.layout.pieces(sums))
    update = step.update_program.jitted(*inputs)
    programs["update"] = [{"file": "update.hlo"} | export(update, inputs, out / "update.hlo", variables)]

    write_json(out / "epoch.json", describe_epoch(shares, step.split.ranks))
    lanes = [(n, *lane) for n, share in enumerate(shares[:_CHECKED_UPDATES]) for (lane,) in share.micro_batches]
    arrays = {
        f"{update}/{number}/{name}": value
        for number, (update, batch, keys) in enumerate(lanes)
        for name, value in (batch._asdict() | {"keys": keys}).items()
        if value.size
    }
    (out / "check").mkdir(exist_ok=True)
    np.savez_compressed(out / "check/batches.npz", **arrays)
    write_json(
        out / "check/programs.json",
        {
            "config": step.trainable.model.config.to_dict(),
            "programs": programs,
            "xla_flags": with_gpu_flags(""),
            "weights": {weight.name: weight.transposed for weight in weights},
            "state": {weight.name: describe(weight.variable) for weight in state},
            "is_fused": step.execution.is_fused,
            "piece_sizes": step.layout.sizes,  # by vector. After the first piece, each is a bundle of gradients.
            "bundles": [[weights[number].name for number in bundle.shapes] for bundle in step.layout.bundles],
            "word": len(step.example_inputs()[0][2]),
        },
    )
    shutil.copy(Path(__file__).with_name("check.py"), out)


def describe(variable: tf.Variable) -> dict[str, Any]:
    """A new run's state has one value throughout each variable."""
    return {"shape": variable.shape.as_list(), "dtype": variable.dtype.name, "value": variable.numpy().flat[0].item()}


def export_reference(config: Config, model_config: Any, key: str, tokens: float, out: Path) -> None:
    tf.keras.mixed_precision.set_global_policy("mixed_bfloat16")
    model = TFAutoModelForQuestionAnswering.from_config(model_config)
    model.build_in_name_scope()
    optimizer = tf.keras.optimizers.legacy.Adam(reference.RATE)  # Addons' AdamW is this, when nothing decays.
    recipe = reference.Training(config, key, xla=False, model=model, optimizer=optimizer, all_dense=True)
    inputs = recipe.inputs_for(np.zeros(config.per_gpu_batch_size, int))
    export(tf.function(recipe.update, jit_compile=True), inputs, out / "update.hlo", [])
    write_json(out / "batch.json", {"shape": "x".join(map(str, inputs[0]["input_ids"].shape)), "tokens": tokens})


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu_step", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="google-bert/bert-base-uncased")
    parser.add_argument("--batch_size", type=int, default=32)
    parser.add_argument("--ranks", type=int, default=1, help="Each update is then that of its slowest rank.")
    parser.add_argument("--unfused", action="store_true", help="as on an older GPU. Only this step runs on a CPU too.")
    parser.add_argument("--train_file", help="default: SQuAD v1.1's, downloaded")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--max_seq_length", type=int, default=Config.max_seq_length)
    parser.add_argument("--doc_stride", type=int, default=Config.doc_stride)
    parser.add_argument("--fsx_prefix")
    parser.add_argument("--gradient_checkpointing", action="store_true")
    parser.add_argument("--reference", action="store_true")
    flags = parser.parse_args()

    file = flags.train_file or named_file("squadv1", "train", prefix_of(Config(fsx_prefix=flags.fsx_prefix)))
    given = {
        name: vars(flags)[name] for name in ("max_seq_length", "doc_stride", "fsx_prefix", "gradient_checkpointing")
    }
    given |= {"model_name_or_path": flags.model, "per_gpu_batch_size": flags.batch_size}
    config = Config(**given, train_file=file, validation_file=file, batching="packed", precision="bf16")
    key, windows = prepare_windows(config)
    os.environ[verdicts.VARIABLE] = "unfused" if flags.unfused else "unchecked"
    step, batcher = plan_step(config, flags.ranks, on_gpu=True)
    stream = Stream.of(windows, config.seed)
    loaders = [Loader(batcher, step.split, stream, rank=rank) for rank in range(flags.ranks)]
    shares = [
        max((loader.take(update) for loader in loaders), key=lambda share: sum(b.ids.size for b in share.batches))
        for update in range(-(-len(windows) // step.split.global_batch))
    ]
    export_step(step, shares, flags.out)
    if flags.reference and has_stock_class(step.trainable.model.config.model_type):
        export_reference(
            config,
            step.trainable.model.config,
            key,
            flags.batch_size * float(windows.lengths.mean()),
            flags.out / "reference",
        )
    print(f"To check it on a GPU, copy {flags.out} there and run: python {flags.out.name}/check.py")


if __name__ == "__main__":
    main()

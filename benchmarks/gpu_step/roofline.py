"""Compiles exported updates for an H100, with no GPU, and adds up the least time that their kernels need.

It is a model, never a measurement. A kernel costs its FLOPs, its bytes or a launch, whichever takes longest. A fused
attention kernel is charged for all the arithmetic and bytes of each block that it visits, at FlashAttention-2's speed.
The GPU's cache counts for nothing, and neither does the host. The compiler is JAX's XLA, with the job's flags.
"""

import argparse
import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from benchmarks.gpu_step.check import compile_module

# The first two were measured on an H100 SXM, by a large bf16 product and a large copy.
FLOPS_A_SECOND, BYTES_A_SECOND, LAUNCH_SECONDS = 798e12, 3.0e12, 2e-6
FUSED_FLOPS_A_SECOND = 335e12  # FlashAttention-2's best on an H100 (Dao, 2023), which is 34% of the peak
# For each fused attention kernel: the products at each visit, and the blocks that a program reads or writes once.
_ATTENTION = {"attend": (2, 2), "query_gradient": (3, 4), "key_and_value_gradients": (4, 4)}
H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "memory_bandwidth": 3_352_320_000_000,
    "device_memory_size": 84_978_434_048,
    "l2_cache_size": 50 << 20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 1 << 16,
    "registers_per_core_limit": 1 << 16,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 }",
}
DENSE, ATTENTION, OTHER = KINDS = ("dense products", "attention", "all else")
Batches = tuple[tuple[int, ...], ...]  # the lengths of the windows in each of some passes
_NO_KERNEL = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element")
_INSTRUCTION = re.compile(
    r"^ +(?:ROOT )?(?P<name>%\S+) = (?P<result>.*?) (?P<op>[a-z-]+)\((?P<operands>[^)]*)\)(?P<rest>.*)", re.M
)


def h100(xla_flags: str) -> Any:
    os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1", "TF_CPP_MIN_LOG_LEVEL": "3"}
    os.environ["XLA_FLAGS"] = xla_flags
    from jax.experimental.topologies import get_topology_desc

    facts = " ".join(f"{name}: {value}" for name, value in H100.items())
    target = f'platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }} gpu_device_info {{ {facts} }}'
    return get_topology_desc(platform="cuda", target_config=target, topology="1x1x1").devices[0]


def arrays_in(text: str) -> list[tuple[float, list[int]]]:
    """Each array's bytes and dimensions."""
    found = []
    for bits, listed in re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", text):
        dimensions = list(map(int, re.findall(r"\d+", listed)))
        found.append((int(bits or 8) / 8 * math.prod(dimensions), dimensions))
    return found


@cache
def tiles_and_visits(batches: Batches, block: int, behind: int, ahead: int, slots: int) -> tuple[float, float]:
    """Returns a head's mean numbers of tiles, and of the blocks that those visit. A tile of filler visits itself."""
    tiles = visits = 0
    for lengths in batches:
        spans = [min(at + block + ahead, n) - max(at - behind, 0) for n in lengths for at in range(0, n, block)]
        spans += [block] * math.ceil((slots - sum(lengths)) / block)
        tiles, visits = tiles + len(spans), visits + sum(math.ceil(span / block) for span in spans)
    return tiles / len(batches), visits / len(batches)


def fused_attention_cost(call: str, batches: Batches) -> tuple[float, float] | None:
    """Returns the seconds of arithmetic and the bytes, if this is the call of such a kernel."""
    if not (found := re.search(rf"@({'|'.join(_ATTENTION)})_bf16_bf16_(\d+)x(\d+)", call)):
        return None
    (products, once), block, head_dim = _ATTENTION[found[1]], int(found[2]), int(found[3])
    slots, heads, _, _, behind, ahead = map(int, re.findall(r"%scalar\d+ = arith.constant (\d+)", call)[:6])
    seen = (ahead, behind) if found[1] == "key_and_value_gradients" else (behind, ahead)
    tiles, visits = tiles_and_visits(batches, block, *seen, slots)
    flops = heads * visits * products * 2 * block * block * head_dim
    return flops / FUSED_FLOPS_A_SECOND, heads * (2 * visits + once * tiles) * block * (2 * head_dim + 4)


def kernels_in(hlo: str, batches: Batches) -> Iterator[tuple[str, float, float]]:
    """Returns each kernel's kind, the seconds of its arithmetic, and its bytes."""
    definitions, entry = hlo.split("\nENTRY ")
    gathering = {body.split()[0] for body in definitions.split("\n\n") if " gather(" in body}
    arrays = {}
    for line in _INSTRUCTION.finditer(entry):
        written = arrays[line["name"]] = arrays_in(line["result"])
        if line["op"] in ("while", "conditional"):
            raise SystemExit(f"{line['name']} is a {line['op']}, whose kernels this model cannot count.")
        if line["op"] in _NO_KERNEL:
            continue
        operands = [arrays[name] for name in re.findall(r"%[\w.-]+", line["operands"])]
        read = [sum(size for size, _ in operand) for operand in operands]
        if cost := fused_attention_cost(line["rest"], batches):
            yield ATTENTION, *cost
            continue
        if "__cublas" in line["rest"]:
            result = written[0][1]
            axes = re.search(r'"lhs_contracting_dimensions":(\[.*?\])', line["rest"])[1]
            flops = 2 * math.prod(result) * math.prod(operands[0][0][1][int(axis)] for axis in json.loads(axes))
            moved = sum(read) + sum(size for size, _ in written[:-1] or written)  # no workspace
            yield ATTENTION if len(result) > 2 else DENSE, flops / FLOPS_A_SECOND, moved
            continue
        output = sum(size for size, _ in written)
        if gathering & set(re.findall(r"calls=(%[\w.-]+)", line["rest"])):  # It reads only the rows that it takes.
            read = [min(size, output) for size in read]
        shapes = [shape for each in (written, *operands) for _, shape in each]
        has_scores = any(len(shape) > 2 and shape[-1] == shape[-2] > 128 for shape in shapes)
        yield ATTENTION if has_scores else OTHER, 0, sum(read) + output


def cost_of(path: Path, device: Any, batches: Batches = ()) -> Counter[str]:
    executable = compile_module(path, device, to_run=False)
    cost = Counter({"temporary": executable.get_compiled_memory_stats().temp_size_in_bytes})
    for kind, computing, moved in kernels_in(executable.hlo_modules()[0].to_string(), batches):
        seconds = max(computing, moved / BYTES_A_SECOND, LAUNCH_SECONDS)
        cost.update({"kernels": 1, "bytes": moved, "seconds": seconds, kind: seconds})
    return cost


def print_row(name: str, shape: str, tokens: float, costs: list[Counter[str]]) -> None:
    cost, temporary = sum(costs, Counter()), f"{max(each['temporary'] for each in costs) / 1e9:.2f} GB"
    if len(costs) > 2:  # The parts of a pass hand their activations on as results, which XLA does not count.
        temporary = "not known"
    cells = [name, shape, f"{cost['kernels']:,}", f"{cost['bytes'] / 1e9:.1f} GB", temporary]
    cells += [f"{cost[each] * 1e3:.2f} ms" for each in (*KINDS, "seconds")]
    print(f"| {' | '.join(cells)} | {cost['seconds'] / tokens * 1e6:.2f} µs |", flush=True)


def report(folder: Path, device: Any) -> None:
    programs = json.loads((folder / "check/programs.json").read_text())["programs"]
    epoch, update = json.loads((folder / "epoch.json").read_text()), cost_of(folder / "update.hlo", device)
    columns = ["Update", "Shape", "Kernels", "Moved", "Temporary memory", *map(str.capitalize, KINDS)]
    columns += ["Modelled time", "For a real token"]
    print(f"\nA model of one update of {folder} on an H100:\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    seconds = epoch["updates"] * update["seconds"]
    for shape, use in sorted(epoch["shapes"].items(), key=lambda each: -each[1]["passes"]):
        parts = [cost_of(folder / part["file"], device, tuple(map(tuple, use["lengths"]))) for part in programs[shape]]
        seconds += use["passes"] * sum(part["seconds"] for part in parts)
        print_row(f"squad_job, {use['passes']:,} times an epoch", shape, use["tokens"], [*parts, update])
    if (reference := folder / "reference").is_dir():
        batch = json.loads((reference / "batch.json").read_text())
        print_row("Reference recipe, XLA", batch["shape"], batch["tokens"], [cost_of(reference / "update.hlo", device)])
    print(f"\nAn epoch, in all its shapes: {seconds:.1f} s, or {seconds / epoch['tokens'] * 1e6:.3f} µs a real token.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="as `python -m benchmarks.gpu_step` writes them")
    folders = parser.parse_args().folders
    device = h100(json.loads((folders[0] / "check/programs.json").read_text())["xla_flags"])
    for folder in folders:
        report(folder, device)


if __name__ == "__main__":
    main()

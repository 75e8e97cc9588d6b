"""Checks squad_job's exported update against PyTorch on this machine's GPU, and times both: `python check.py`.

`python -m benchmarks.gpu_step` puts it beside the programs. It needs JAX, PyTorch and transformers, but no TensorFlow
and no network: JAX's XLA compiles the programs, and the weights come from a seed. An unfused step also runs on a CPU.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

RATE = 3e-5
UPDATE_KEY = np.array([20, 26], np.uint32)  # for the dropout of what all windows share
Arrays = dict[str, np.ndarray]


def compile_module(path: Path, device: Any, *, to_run: bool = True) -> Any:
    """JAX has no public way to compile another framework's HLO."""
    from jax._src import compiler
    from jax._src.interpreters import mlir
    from jax._src.lib import _jax, xla_client

    with mlir.make_ir_context():
        module = mlir.ir.Module.parse(_jax.mlir.hlo_to_stablehlo(path.read_bytes()))
        operations = [op for function in module.body.operations for op in function.regions[0].blocks[0].operations]
        for op in operations:
            if op.operation.name == "mhlo.copy":  # of a variable that is updated. StableHLO has no such op.
                op.result.replace_all_uses_with(op.operands[0])
                op.erase()
            elif "result_tilings" in op.attributes:  # JAX 0.11 adds it, empty, and its GPU plug-in cannot read it.
                del op.attributes["result_tilings"]
        build = device.client.compile_and_load if to_run else device.client.compile
        return build(module, xla_client.DeviceList((device,)), compiler.get_compile_options(1, 1))


class Export:
    def __init__(self, folder: Path) -> None:
        self.folder, self.facts = folder, json.loads((folder / "check/programs.json").read_text())
        passes: dict[int, dict[int, Arrays]] = {}
        with np.load(folder / "check/batches.npz") as arrays:
            for key, value in arrays.items():
                update, number, name = key.split("/")
                passes.setdefault(int(update), {}).setdefault(int(number), {})[name] = value
        self.updates = [list(own.values()) for own in passes.values()]
        self.tokens = sum(int(batch["lengths"].sum()) for update in self.updates for batch in update)

    def torch_model(self, attention: str) -> Any:
        import torch
        from transformers import AutoConfig, AutoModelForQuestionAnswering

        torch.manual_seed(0)
        config = AutoConfig.for_model(**self.facts["config"])
        model = AutoModelForQuestionAnswering.from_config(config, attn_implementation=attention).float()
        with torch.no_grad():  # Fresh biases are all 0 and fresh scales all 1, which would hide a mix-up.
            for parameter in model.parameters():
                parameter += 0.01 * torch.randn_like(parameter)
        return model.to("cuda" if torch.cuda.is_available() else "cpu").train()


class Ours:
    def __init__(self, export: Export, weights: Arrays) -> None:
        import jax

        jax.config.update("jax_enable_x64", True)
        self._facts, self._put, self.device = export.facts, jax.device_put, jax.devices()[0]
        self._programs = self._facts["programs"]
        files = [part["file"] for parts in self._programs.values() for part in parts]
        with ThreadPoolExecutor() as pool:
            compiled = pool.map(lambda file: compile_module(export.folder / file, self.device), files)
            self._compiled = dict(zip(files, compiled, strict=True))
        values = {name: weights[name].T if turned else weights[name] for name, turned in self._facts["weights"].items()}
        values |= {name: np.full(s["shape"], s["value"], s["dtype"]) for name, s in self._facts["state"].items()}
        self._variables = {name: self._put(np.array(value, order="C")) for name, value in values.items()}

    def sums(self, update: list[Arrays]) -> list[Any]:
        terms, totals = np.float32(sum(np.count_nonzero(batch["lengths"]) for batch in update)), []
        for batch in update:
            word = np.zeros(self._facts["word"], np.float32)
            word[0] = 0 if totals else RATE
            arrays = [*batch.values(), terms, word, UPDATE_KEY]
            held, vectors = {"batch": self._put(np.concatenate([each.ravel().view(np.uint32) for each in arrays]))}, []
            for part in self._programs["x".join(map(str, batch["ids"].shape))]:
                results = self._run(part, [held[name] for name in part["reads"]])
                own = len(results) - len(part["hands_on"])
                vectors += results[:own]
                held.update(zip(part["hands_on"], results[own:], strict=True))
            totals = [a + b for a, b in zip(totals, vectors, strict=True)] if totals else vectors
        return totals[::-1]

    def pieces(self, sums: list[Any]) -> list[Any]:
        by_vector = zip(map(np.asarray, sums), self._facts["piece_sizes"], strict=True)
        return self._put([piece for vector, sizes in by_vector for piece in np.split(vector, np.cumsum(sizes)[:-1])])

    def apply(self, sums: list[Any], pieces: list[Any]) -> Any:
        return self._run(self._programs["update"][0], [*sums, *pieces])[0]

    def loss_and_gradients(self, pieces: list[Any]) -> tuple[float, Arrays]:
        (metrics, *vectors), gradients = map(np.asarray, pieces), {}
        for names, vector in zip(self._facts["bundles"], vectors, strict=True):
            parts = np.split(vector, np.cumsum([self._variables[name].size for name in names]))
            gradients |= {name: self._as_in_pytorch(name, part) for name, part in zip(names, parts, strict=False)}
        loss_sum, terms = metrics[self._facts["word"] :][:2]
        return loss_sum / terms, gradients

    def weights(self) -> Arrays:
        return {name: self._as_in_pytorch(name, np.array(self._variables[name])) for name in self._facts["weights"]}

    def _as_in_pytorch(self, name: str, value: np.ndarray) -> np.ndarray:
        value = value.reshape(self._variables[name].shape)
        return value.T if self._facts["weights"][name] else value

    def _run(self, program: dict[str, Any], arguments: list[Any]) -> list[Any]:
        inputs = [*arguments, *(self._variables[variable] for variable in program["takes"])]
        outputs = self._compiled[program["file"]].execute(inputs)
        count = len(outputs) - len(program["changes"])
        self._variables.update(zip(program["changes"], outputs[count:], strict=True))
        return outputs[:count]


def windows_in(update: list[Arrays]) -> list[dict[str, Any]]:
    return [
        {name: batch[name].ravel()[offset : offset + length] for name in ("ids", "types")}
        | {name: batch[name][number] for name in ("starts", "ends", "keys")}
        for batch in update
        for number, (offset, length) in enumerate(zip(batch["offsets"], batch["lengths"], strict=True))
        if length
    ]


def torch_inputs(model: Any, windows: list[dict[str, Any]]) -> dict[str, Any]:
    import torch

    ids, types, mask = np.zeros((3, len(windows), max(len(window["ids"]) for window in windows)), np.int64)
    ids[:] = model.config.pad_token_id
    for row, window in enumerate(windows):
        real = slice(len(window["ids"]))
        ids[row, real], types[row, real], mask[row, real] = window["ids"], window["types"], 1
    inputs = {"input_ids": ids, "attention_mask": mask}
    inputs |= {"token_type_ids": types} if getattr(model.config, "type_vocab_size", 0) else {}
    inputs |= {f"{end}_positions": [int(window[f"{end}s"]) for window in windows] for end in ("start", "end")}
    return {name: torch.tensor(value) for name, value in inputs.items()}


def dropout_as_ours(key: np.ndarray) -> Any:
    """Has PyTorch drop what squad_job drops in one window: its n-th call hashes the key, n, and each value's index."""
    import torch

    sites = itertools.count(1)

    def dropout(x: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        own = UPDATE_KEY if x.ndim == 2 else key
        first, second = (own + np.array([0x9E3779B1, 0x7FEB352D], np.uint32) * np.uint32(next(sites))).astype(np.uint32)
        bits = np.arange(x.numel(), dtype=np.uint32) + first
        bits = (bits ^ bits >> 17) * np.uint32(0xED5AD4BB) + second
        bits = (bits ^ bits >> 11) * np.uint32(0xAC4C1B51)
        bits = (bits ^ bits >> 15) * np.uint32(0x31848BAB)
        return x * torch.tensor(bits >= int(p * 2**32), device=x.device).reshape(x.shape) / (1 - p)

    return mock.patch("torch.nn.functional.dropout", dropout)


def torch_gradients(
    model: Any, windows: list[dict[str, Any]], dtype: Any = None, scale: float = 1
) -> tuple[float, Arrays]:
    """One window at a time, so with no padding. `dtype` is autocast's."""
    import torch

    model.zero_grad()
    total = 0.0
    for window in windows:
        inputs = {name: value.to(model.device) for name, value in torch_inputs(model, [window]).items()}
        with dropout_as_ours(window["keys"]), torch.autocast(model.device.type, dtype, enabled=dtype is not None):
            loss = model(**inputs).loss.float() / len(windows)
        (loss * scale).backward()
        total += loss.item()
    found = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.named_parameters()}
    return total, {name: gradient.cpu().numpy() / scale for name, gradient in found.items()}


def torch_weights(model: Any) -> Arrays:
    return {name: parameter.detach().cpu().numpy().copy() for name, parameter in model.named_parameters()}


def relative_error(found: Arrays, expected: Arrays) -> float:
    gap = sum(np.square(found[name] - value).sum(dtype=np.float64) for name, value in expected.items())
    return float(np.sqrt(gap / sum(np.square(value).sum(dtype=np.float64) for value in expected.values())))


def check(export: Export, ours: Ours, model: Any) -> bool:
    import torch

    passed = []

    def judge(what: str, error: float, limit: float, basis: str) -> None:
        passed.append(error <= limit)
        print(f"{'ok' if passed[-1] else 'WRONG':7}{what}: error {error:.2e}, limit {limit:.2e} ({basis})", flush=True)

    for shape, update in {update[0]["ids"].shape: update for update in reversed(export.updates)}.items():
        true_loss, truth = torch_gradients(model, windows_in(update))
        _, autocast = torch_gradients(model, windows_in(update), torch.bfloat16)
        loss, gradients = ours.loss_and_gradients(pieces := ours.pieces(sums := ours.sums(update)))
        judge(f"loss at {shape}", abs(loss / true_loss - 1), 2**-8, "bf16's rounding")
        limit = 2 * relative_error(autocast, truth)
        judge(f"gradients at {shape}", relative_error(gradients, truth), limit, "twice that of PyTorch's autocast")
        # Attention's gradients are too small to show in the total.
        matrices = [name for name, value in truth.items() if value.ndim == 2]
        mine, theirs = (max(relative_error(each, {n: truth[n]}) for n in matrices) for each in (gradients, autocast))
        judge(f"the worst matrix at {shape}", mine, 4 * theirs, "four times that of autocast's worst")

    before = torch_weights(model)
    for name, parameter in model.named_parameters():
        parameter.grad = torch.tensor(gradients[name], device=model.device)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    # Keras adds its epsilon before it corrects the second moment's bias, and PyTorch afterwards.
    torch.optim.AdamW(model.parameters(), RATE, eps=1e-7 / (1 - 0.999) ** 0.5, weight_decay=0).step()
    ours.apply(sums, pieces)
    changes = [
        {name: after[name] - before[name] for name in before} for after in (ours.weights(), torch_weights(model))
    ]
    judge("AdamW's update", relative_error(*changes), 1e-2, "float32's rounding of the weights")
    return all(passed)


def median_seconds(run_all: Callable[[], Any], rounds: int) -> float:
    """`run_all` must wait for the device. Its first call warms up."""
    seconds = []
    for _ in range(rounds + 1):
        began = time.perf_counter()
        run_all()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[1:])


def time_ours(export: Export, ours: Ours, rounds: int) -> float:
    # TensorFlow hands the update views of each new vector. JAX has no views, so copies of one stand in for them.
    pieces = ours.pieces(ours.sums(export.updates[0]))
    return median_seconds(lambda: int([ours.apply(ours.sums(update), pieces) for update in export.updates][-1]), rounds)


def time_pytorch(export: Export, rounds: int, compiled: bool) -> float:
    import torch

    model = export.torch_model("sdpa")
    windows = sorted((w for update in export.updates for w in windows_in(update)), key=lambda w: -len(w["ids"]))
    size = len(windows) // len(export.updates)
    batches = [torch_inputs(model, windows[first : first + size]) for first in range(0, len(windows), size)]
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0, fused=True)
    forward = torch.compile(model, dynamic=True) if compiled else model

    def run_all() -> float:
        for inputs in batches:
            with torch.autocast(model.device.type, torch.bfloat16):
                loss = forward(
                    **{name: value.to(model.device, non_blocking=True) for name, value in inputs.items()}
                ).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    return median_seconds(run_all, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--minutes", type=float, default=7.5, help="A peer that is not done by then is left out.")
    flags = parser.parse_args()
    deadline = time.monotonic() + 60 * flags.minutes
    os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "HF_HUB_OFFLINE": "1"}

    export = Export(Path(__file__).parent)
    os.environ["XLA_FLAGS"] = f"{export.facts['xla_flags']} {os.environ.get('XLA_FLAGS', '')}"  # The last one counts.
    model = export.torch_model("eager")
    if export.facts["is_fused"] and model.device.type == "cpu":
        sys.exit("The fused kernels need a GPU. To try the check on a CPU, export the step with --unfused.")
    ours = Ours(export, torch_weights(model))
    if (ours.device.platform == "cpu") != (model.device.type == "cpu"):
        sys.exit("Only one of JAX and PyTorch sees a GPU. Install both with CUDA, or set CUDA_VISIBLE_DEVICES=")
    print(f"On {ours.device.device_kind}, in bf16 with dropout on, against PyTorch in float32:", flush=True)
    if not check(export, ours, model):
        sys.exit("The update differs from PyTorch's, so it is not timed.")

    our_seconds = time_ours(export, ours, flags.rounds)

    def report(name: str, seconds: float) -> None:
        cells = f"{1e3 * seconds / len(export.updates):.2f} ms | {export.tokens / seconds:,.0f}"
        print(f"| {name} | {cells} | {seconds / our_seconds:.2f}× |", flush=True)

    print(f"\nMedians of {flags.rounds} rounds of {len(export.updates)} updates, on the same windows:\n")
    print("| Contender | An update | Tokens a second | squad_job against it |\n|---|---|---|---|")
    report("squad_job", our_seconds)
    for name, compiled in (("PyTorch, grouped by length", False), ("PyTorch, grouped, `torch.compile`", True)):
        with multiprocessing.get_context("spawn").Pool(1) as pool:  # Its process can be ended at the deadline.
            peer = pool.apply_async(time_pytorch, (export, flags.rounds, compiled))
            try:
                report(name, peer.get(max(deadline - time.monotonic(), 0)))
            except multiprocessing.TimeoutError:
                print(f"| {name} | not done within --minutes {flags.minutes:g} | | |")


if __name__ == "__main__":
    main()

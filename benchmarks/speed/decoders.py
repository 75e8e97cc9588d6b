"""Compares LoRA on a decoder with peft's, and its writing with that of PyTorch's transformers."""

import re
from dataclasses import replace
from itertools import groupby

from benchmarks.speed.worker import Worker
from benchmarks.speed.workload import make_turns
from benchmarks.tables import OURS, ratios, spread, table
from squad_job.config import Config
from squad_job.data.examples import Example

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEFT = {
    "peft, as its manual has it": {"all_logits": True},
    "peft, logits for the answers alone": {},
    "The same, plain attention": {"attention": "eager"},
    "The same, plain attention, layers compiled": {"attention": "eager", "by_layer": True},
}


def compare_lora(config: Config, *, steps: int, rounds: int, only: str) -> None:
    """PyTorch's batches are grouped by length. Each contender first takes every turn once, as some compile for it."""
    ours = Worker("ours.Training", config)
    lengths = ours.call("lengths")
    turns = make_turns(lengths, batch_size=config.per_gpu_batch_size, steps=steps, rounds=rounds)
    workers, inputs = {OURS: ours}, {OURS: turns}
    for name, options in PEFT.items():
        if re.search(only, name):
            workers[name] = Worker("pytorch_decoder.Training", config, **options)
            inputs[name] = [ours.call("prompts_and_targets", turn.grouped) for turn in turns]
    for name, worker in workers.items():
        for turn in inputs[name] if name == OURS or "by_layer" in PEFT[name] else inputs[name][:1]:
            worker.call("train", turn)
    rates: dict[str, list[float]] = {name: [] for name in workers}
    for number, turn in enumerate(turns):
        for name, worker in workers.items():
            rates[name].append(turn.grouped.size / worker.timed("train", inputs[name][number])[0])
    tokens = sum(lengths[turn.grouped].mean() for turn in turns) / rounds
    table(
        f"LoRA on `{config.model_name_or_path}` in {config.precision}, at batch {config.per_gpu_batch_size}, "
        f"{tokens:.0f} tokens a window",
        ["Contender", "Windows a second", "Ours against it", "Peak memory"],
        [
            [
                name,
                spread(own),
                spread(ratios(rates[OURS], own), "×") * (name != OURS),
                f"{workers[name].finish():.2f} GB",
            ]
            for name, own in rates.items()
        ],
    )


def compare_writing(config: Config, examples: list[Example], *, questions: int, rounds: int) -> None:
    """Each round has other contexts, from all over the file."""
    contexts = [list(own) for _, own in groupby(examples, key=lambda example: example.context)]
    spread_out = contexts[:: max(len(contexts) // (questions * rounds), 1)]
    config, rows = replace(config, per_device_eval_batch_size=16), []
    ours, theirs = Worker("ours.Writing", config), Worker("pytorch_decoder.Writing", config)
    theirs.call("write", ours.call("write", examples[:2])[0])
    for kind, most in (("All of each context's", None), ("One for each context", 1)):
        rates, same = {ours: [], theirs: []}, 0
        for number in range(rounds):
            own = spread_out[number::rounds]
            own = [each for start in range(5) for each in own[start::5]]  # So that a few span the file too.
            asked = [example for context in own for example in context[:most]][:questions]
            seconds, (prompts, texts) = ours.timed("write", asked)
            rates[ours].append(len(asked) / seconds)
            seconds, expected = theirs.timed("write", prompts)
            rates[theirs].append(len(asked) / seconds)
            same += sum(a == b for a, b in zip(texts, expected, strict=True))
        lead = spread(ratios(rates[ours], rates[theirs]), "×")
        rows.append([kind, *map(spread, rates.values()), lead, f"{same} of {len(asked) * rounds}"])
    table(
        f"Questions a second that `{config.model_name_or_path}` answers in {config.precision}. The peak memory is "
        f"{ours.finish():.2f} GB, and PyTorch's {theirs.finish():.2f} GB",
        ["Questions", OURS, "PyTorch, grouped by length", "Ours against it", "The same text"],
        rows,
    )

"""Times `Predictor` and the pipeline in turns, on the same real questions, and measures the confidence."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.release import HERE, RELEASE, release_checkout
from benchmarks.tables import cpu_name, ratios, spread, table
from squad_job import Config, Example, Predictor, read_examples
from squad_job.config.paths import prefix_of
from squad_job.data.examples import dump_lines
from squad_job.data.reading.datasets import named_file
from squad_job.evaluation.confidence import Reliability
from squad_job.evaluation.scoring import Rules, score_answer
from squad_job.runtime.files import read_json, write_text

DISTILBERT = "distilbert/distilbert-base-cased-distilled-squad"
PIPELINE, FOLDER, FLOAT32, INT8 = "The pipeline", "`Predictor`", "`Predictor`, ONNX", "`Predictor`, ONNX in int8"
RELEASED = f"`Predictor` of {RELEASE}"
PARTS = ("speed", "confidence", "documents")
# Each library is told to leave the other alone, as if it were not installed. Neither asks the Hub anything.
QUIET = {"HF_HUB_OFFLINE": "1", "TF_CPP_MIN_LOG_LEVEL": "3", "TRANSFORMERS_VERBOSITY": "error"}
ALONE = {"ours": {"USE_TORCH": "0", "USE_TF": "1"}, "pipeline": {"USE_TORCH": "1", "USE_TF": "0"}}


class Contender:
    def __init__(self, kind: str, model: str | Path, checkout: Path = HERE) -> None:
        command = [sys.executable, "-W", "ignore", Path(__file__).with_name("contender.py"), kind, model]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        environment = os.environ | QUIET | ALONE[kind] | {"PYTHONPATH": str(checkout)}
        self._process = subprocess.Popen(command, **pipes, text=True, env=environment)

    def seconds(self, examples: list[Example], *, one_at_a_time: bool) -> float:
        order = {part: [getattr(each, part) for each in examples] for part in ("question", "context")}
        print(json.dumps(order | {"one_at_a_time": one_at_a_time}), file=self._process.stdin, flush=True)
        return float(self._process.stdout.readline())

    def finish(self) -> None:
        self._process.communicate()


def squad_job(*words: object) -> dict:
    return json.loads(subprocess.check_output([sys.executable, "-m", "squad_job", *map(str, words)]))


def compare_speed(entries: dict[str, tuple], examples: list[Example], *, many: int, rounds: int) -> None:
    starts, singles, rates = ({name: [] for name in entries} for _ in range(3))
    for _ in range(rounds):
        for name, entry in entries.items():
            began = time.perf_counter()
            (contender := Contender(*entry)).seconds(examples[:1], one_at_a_time=True)
            starts[name].append(time.perf_counter() - began)
            contender.finish()
    contenders = {name: Contender(*entry) for name, entry in entries.items()}
    for contender in contenders.values():
        contender.seconds(examples[:20], one_at_a_time=True)
        contender.seconds(examples[:64], one_at_a_time=False)
    for turn in range(rounds):
        for name, contender in contenders.items():
            singles[name].append(1000 * contender.seconds(examples[50 * turn :][:50], one_at_a_time=True))
        for name, contender in contenders.items():
            rates[name].append(many / contender.seconds(examples[:many], one_at_a_time=False))
    for contender in contenders.values():
        contender.finish()

    def cell(figures: dict[str, list[float]], name: str, unit: str) -> str:
        own = spread(figures[name], unit, 1)
        return own if name == PIPELINE else f"{own}: {spread(ratios(figures[name], figures[PIPELINE]), '×')}"

    header = ["Contender", "One question", f"Questions a second, {many} in a call", "From Python's start to an answer"]
    rows = [[name, cell(singles, name, " ms"), cell(rates, name, ""), cell(starts, name, " s")] for name in entries]
    table(f"On {cpu_name()}. Medians of {rounds}, with the range, and then against the pipeline", header, rows)
    if RELEASED in entries:
        print(f"\nOne question takes {spread(ratios(singles[FOLDER], singles[RELEASED]), '×')} the time of {RELEASED}.")


def measure_confidence(model: str, int8: Path, sets: list[list[Example]], folder: Path) -> None:
    """The calibration is fitted to the model, and the export keeps it."""
    for name, examples in zip(("fitting", "other"), sets, strict=True):
        write_text(folder / f"{name}.jsonl", "\n".join(dump_lines(examples)))

    def evaluate(model: object, name: str, *flags: object) -> Path:
        places = ["--output_dir", out := Path(tempfile.mkdtemp(dir=folder)), "--fsx_prefix", folder]
        squad_job("evaluate", "--model", model, "--validation_file", folder / f"{name}.jsonl", *places, *flags)
        return out

    calibration, rows = evaluate(model, "fitting") / "calibration.json", []
    threshold = read_json(calibration)["held_out"]["thresholds"]["90"]["min_confidence"]
    for name, each in ((FOLDER, model), (INT8, int8)):
        out = evaluate(each, "other", "--calibration", calibration)
        firsts = [own[0] for own in read_json(out / "eval_nbest_predictions.json").values()]
        right = np.array([each["exact"] for each in read_json(out / "eval_marks.json")["questions"]])
        scores, confidences = (np.array([first[key] for first in firsts]) for key in ("probability", "confidence"))
        errors = (Reliability(values, right, right >= 0, False).expected_error for values in (scores, confidences))
        kept = confidences >= threshold
        f1, trusted = read_json(out / "eval_results.json")["f1"], f"{right[kept].mean():.1%} on {kept.mean():.1%}"
        rows.append([name, f"{f1:.2f}", *(f"{error:.3f}" for error in errors), trusted])
    header = ["Model", "F1", "Error of `score`", "Error of `confidence`", "Precision at the threshold for 90%"]
    table(f"Fitted on {len(sets[0])} questions, and judged on {len(sets[1])} about other contexts", header, rows)


def measure_documents(model: Path, examples: list[Example], *, questions: int, documents: int = 10) -> None:
    """Each question is put to its own paragraph and to those around it, which are on the same subject."""
    predictor, contexts = Predictor(model), list(dict.fromkeys(example.context for example in examples))
    marks = []
    for example in random.Random(0).sample(examples, questions):
        first = contexts.index(example.context) // documents * documents
        texts = dict(enumerate(contexts[first : first + documents]))
        apart = max(predictor(example.question, [*texts.values()]), key=lambda answer: answer["score"])
        together = predictor.across_documents(example.question, texts)
        marks.append([score_answer(example, each["answer"], Rules(version_2=False)).f1 for each in (apart, together)])
    rankings = ("Each document's own `score`", "`across_documents`")
    rows = [[name, f"{100 * np.mean(own):.1f}"] for name, own in zip(rankings, zip(*marks, strict=True), strict=True)]
    table(f"{questions} questions, each put to {documents} paragraphs, in int8", ["Ranked by", "F1 of the first"], rows)


def main() -> None:
    parser = argparse.ArgumentParser("make bench-answering FLAGS=...", description=__doc__)
    parser.add_argument("--validation_file", help="default: SQuAD v1.1's dev set, downloaded")
    parser.add_argument("--answering_parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--questions", type=int, default=500, help="in one call; the confidence takes twice as many")
    parser.add_argument("--fsx_prefix")
    flags, _ = parser.parse_known_args()  # `make bench` gives the training benchmark's flags too.

    dev = flags.validation_file or named_file("squadv1", "dev", prefix_of(Config(fsx_prefix=flags.fsx_prefix)))
    by_context: dict[str, list[Example]] = {}
    for example in (examples := read_examples(dev)):
        by_context.setdefault(example.context, []).append(example)
    groups = random.Random(0).sample([*by_context.values()], len(by_context))
    sets = [[example for group in groups[first::2] for example in group][: 2 * flags.questions] for first in (0, 1)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        squad_job("export", "--model", DISTILBERT, "--output_dir", folder / "int8", "--quantize")
        if "speed" in flags.answering_parts:
            squad_job("export", "--model", DISTILBERT, "--output_dir", folder / "float32")
            ours = {FOLDER: DISTILBERT, FLOAT32: folder / "float32", INT8: folder / "int8"}
            entries = {PIPELINE: ("pipeline", DISTILBERT)}
            entries |= {name: ("ours", model) for name, model in ours.items()}
            entries |= {RELEASED: ("ours", DISTILBERT, release_checkout())} if release_checkout() else {}
            mixed = random.Random(0).sample(sets[0], len(sets[0]))
            compare_speed(entries, mixed, many=flags.questions, rounds=flags.rounds)
        if "confidence" in flags.answering_parts:
            measure_confidence(DISTILBERT, folder / "int8", sets, folder)
        if "documents" in flags.answering_parts:
            measure_documents(folder / "int8", examples, questions=flags.questions // 5)


if __name__ == "__main__":
    main()

"""Measures what helps with 200 labels, on SleepQA, PolicyQA and COVID-QA, and prints Markdown tables.

    python -m benchmarks.few_labels DATA recipes|rates|noise|unanswerable

DATA holds domains/sleepqa.{dev,test}.jsonl, domains/policyqa.{dev,test}.json, covidqa/200423_covidQA.json and
squad/{train-v1.1.rebuilt,dev-v1.1}.json. What has finished is not run again.
"""

import argparse
import csv
import json
import random
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from benchmarks.tables import table
from squad_job import cli, read_examples
from squad_job.data.examples import Example, Span, dump_lines
from squad_job.evaluation.score_sheet import ScoreSheet, bootstrap
from squad_job.runtime import libraries
from squad_job.runtime.log import start_log

DISTILBERT = "distilbert/distilbert-base-cased-distilled-squad"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DOMAINS, SEEDS = ("SleepQA", "PolicyQA", "COVID-QA"), (0, 1, 2)
LABELS, SCORED, STEPS_BETWEEN_AVERAGED = 200, 250, 17
EXCERPT_MARGIN = 250  # characters on average, on each side of a COVID-QA answer


class Bench:
    def __init__(self, data: Path, folder: Path) -> None:
        self.data, self.folder = data, folder
        folder.mkdir(parents=True, exist_ok=True)

    def pools(self, domain: str) -> tuple[list[Example], list[Example]]:
        """Returns the questions to draw labels from, and those to score, which are about other documents."""
        if domain == "COVID-QA":
            examples = [each for each in read_examples(self.data / "covidqa/200423_covidQA.json") if each.target]
            papers = {text: number for number, text in enumerate(dict.fromkeys(each.context for each in examples))}
            odd, even = ([excerpt(each) for each in examples if papers[each.context] % 2 == half] for half in (1, 0))
            return odd, even
        names = {
            "SleepQA": ("domains/sleepqa.dev.jsonl", "domains/sleepqa.test.jsonl"),
            "PolicyQA": ("domains/policyqa.dev.json", "domains/policyqa.test.json"),
            "SQuAD": ("squad/train-v1.1.rebuilt.json", "squad/dev-v1.1.json"),
        }[domain]
        return read_examples(self.data / names[0]), read_examples(self.data / names[1])

    def files(self, domain: str, seed: int, labels: int = LABELS, scored: int = SCORED) -> tuple[Path, Path]:
        """Writes the labels that this seed draws, and the scored questions, which are the same for every seed."""
        paths = self.folder / f"{domain}-{labels}-{seed}.jsonl", self.folder / f"{domain}-{scored}-test.jsonl"
        if not all(path.exists() for path in paths):
            for path, pool, count, own_seed in zip(paths, self.pools(domain), (labels, scored), (seed, 0), strict=True):
                write(path, random.Random(own_seed).sample(pool, count))
        return paths

    def run(self, name: str, command: str, *flags: object) -> Path:
        """Runs a command unless it has finished before, and returns its output folder."""
        output = self.folder / name
        if not (output / "eval_results.json").exists():
            places = ["--fsx_prefix", self.folder, "--output_dir", output, "--run_name", name, "--disable_tqdm"]
            places += ["--checkpoint_dir", self.folder / "checkpoints" / name, "--precision", "fp32"]
            cli.dispatch([command, *map(str, (*places, *flags))])
        return output

    def train(self, name: str, model: str, files: tuple[Path, Path], *flags: object) -> Path:
        return self.run(
            name, "train", "--model", model, "--train_file", files[0], "--validation_file", files[1], *flags
        )

    def evaluate(self, name: str, model: object, file: Path, *flags: object) -> Path:
        return self.run(name, "evaluate", "--model", model, "--validation_file", file, *flags)

    def evaluate_mean(self, name: str, trained: Path, weights: list[Path], file: Path) -> Path:
        """Scores the mean of several models' weights, with the settings of the `trained` one."""
        mean = self.folder / "mean"
        if not (self.folder / name / "eval_results.json").exists():
            shutil.copytree(trained, mean, dirs_exist_ok=True)
            each = [load_file(folder / "model.safetensors") for folder in weights]
            tensors = {key: np.mean([own[key] for own in each], 0) for key in each[0]}
            save_file(tensors, mean / "model.safetensors", {"format": "pt"})
        return self.evaluate(name, mean, file)

    def drop_checkpoints(self, name: str) -> None:
        shutil.rmtree(self.folder / "checkpoints" / name, ignore_errors=True)


def excerpt(example: Example) -> Example:
    """Cuts a whole paper down to the words around the answer, which lies at a random place among them."""
    answer, context = example.target, example.context
    before = random.Random(example.id).randrange(2 * EXCERPT_MARGIN)
    first = context.rfind(" ", 0, max(answer.start - before, 0)) + 1
    last = context.find(" ", answer.start + len(answer.text) + 2 * EXCERPT_MARGIN - before)
    text = context[first : last if last > 0 else None]
    return replace(example, context=text, answers=(Span(answer.text, answer.start - first),))


def write(path: Path, examples: list[Example]) -> None:
    path.write_text("\n".join(dump_lines(examples)) + "\n")


def result(folder: Path, key: str = "f1", name: str = "eval") -> float:
    return json.loads((folder / f"{name}_results.json").read_text())[key]


def recipes(bench: Bench) -> None:
    """Compares each way to train with plain training. The seed draws the labels, and is the run's seed too."""
    from huggingface_hub import hf_hub_download

    start = Path(hf_hub_download(DISTILBERT, "model.safetensors")).parent
    old_answers = ("--max_answer_length", 30, "--align_to_words", "false")
    runs: dict[str, dict[tuple[str, int], Path]] = {}
    for seed in SEEDS:
        for domain in DOMAINS:
            files, name = bench.files(domain, seed), f"{domain}-{seed}"
            saving = ("--checkpoint_frequency", STEPS_BETWEEN_AVERAGED, "--save_total_limit", 4)
            plain = bench.train(f"plain-{name}", DISTILBERT, files, "--seed", seed, "--learning_rate", 3e-5, *saving)
            last = list((bench.folder / "checkpoints" / plain.name).glob("*.ckpt"))
            decay = ("--seed", seed, "--learning_rate", 6e-5, "--layerwise_lr_decay", 0.8)
            found = {
                "No training": bench.evaluate(f"start-{domain}", DISTILBERT, files[1]),
                "Release 1.1.0's defaults": bench.evaluate(f"old-{name}", plain, files[1], *old_answers),
                "Plain training": plain,
                "Mean of the last checkpoints": bench.evaluate_mean(f"averaged-{name}", plain, last, files[1]),
                "A quarter of the starting weights": bench.evaluate_mean(
                    f"mixed-{name}", plain, [start, plain, plain, plain], files[1]
                ),
                "Layer-wise decay": bench.train(f"decayed-{name}", DISTILBERT, files, *decay),
            }
            bench.drop_checkpoints(plain.name)
            bench.drop_checkpoints(f"decayed-{name}")
            for title, folder in found.items():
                runs.setdefault(title, {})[domain, seed] = folder

    def by_question(folders: dict[tuple[str, int], Path]) -> tuple[np.ndarray, list[str]]:
        """Returns each question's F1, as the mean over the seeds, and its context."""
        sheets = [[ScoreSheet.read(folders[each, seed] / "eval_marks.json") for seed in SEEDS] for each in DOMAINS]
        f1 = [np.mean([sheet.columns(as_sets=False)[:, 1:] for sheet in own], 0) for own in sheets]
        return 100 * np.concatenate(f1), [context for own in sheets for context in own[0].contexts]

    rows, (base, contexts) = [], by_question(runs["Plain training"])
    for title, folders in runs.items():
        means = [np.mean([result(folders[domain, seed]) for seed in SEEDS]) for domain in DOMAINS]
        gain = by_question(folders)[0] - base
        ((low, high),) = bootstrap(gain, contexts)
        wins = sum(result(folder) > result(runs["Plain training"][key]) for key, folder in folders.items())
        rows.append([title, *(f"{each:.1f}" for each in means), f"{gain.mean():+.1f} ({low:+.1f} to {high:+.1f})"])
        rows[-1].append(f"{wins} of {len(folders)}")
    table("F1 with 200 labels", ["Recipe", *DOMAINS, "Against plain training", "Runs won"], rows)


def rates(bench: Bench) -> None:
    """Sweeps the learning rate, with one seed."""
    sleep, squad = bench.files("SleepQA", 0), bench.files("SQuAD", 0, labels=800)
    lora, one_epoch = ("--lora_rank", 8), ("--num_train_epochs", 1)
    sweeps = {
        "MiniLM, SleepQA": (MINILM, sleep, (), (3e-5, 1e-4, 2e-4, 4e-4)),
        "MiniLM with LoRA, SleepQA": (MINILM, sleep, lora, (1e-3, 3e-3, 6e-3, 1e-2)),
        "MiniLM, SQuAD": (MINILM, squad, one_epoch, (1e-4, 2e-4, 4e-4)),
        "MiniLM with LoRA, SQuAD": (MINILM, squad, (*one_epoch, *lora), (1e-3, 3e-3, 6e-3)),
    }
    rows = []
    for title, (model, files, flags, tried) in sweeps.items():
        cells = []
        for rate in tried:
            name = re.sub(r"\W+", "-", f"{title} {rate:g}")
            cells.append(f"{rate:g}: {result(bench.train(name, model, files, *flags, '--learning_rate', rate)):.1f}")
            bench.drop_checkpoints(name)
        rows.append([title, ", ".join(cells)])
    table("F1 by learning rate", ["Model and data", "Rate: F1"], rows)


def noise(bench: Bench) -> None:
    """Moves 5% of the labels to other words of their contexts, and looks for them at the top of the review sheet."""
    examples, draw = read_examples(bench.files("SleepQA", 0)[0]), random.Random(0)
    spoilt = set(draw.sample([each.id for each in examples], len(examples) // 20))

    def moved(example: Example) -> Example:
        true, words = example.target, list(re.finditer(r"\S+", example.context))
        spans = zip(words, words[len(true.text.split()) - 1 :], strict=False)
        apart = [
            (a.start(), b.end()) for a, b in spans if b.end() <= true.start or a.start() >= true.start + len(true.text)
        ]
        start, end = draw.choice(apart)
        return replace(example, answers=(Span(example.context[start:end], start),))

    write(file := bench.folder / "noisy.jsonl", [moved(each) if each.id in spoilt else each for each in examples])
    output = bench.run("noisy", "train", "--model", DISTILBERT, "--train_file", file, "--folds", 3)
    with (output / "eval_review.csv").open(encoding="utf-8-sig", newline="") as sheet:
        places = [place for place, row in enumerate(csv.DictReader(sheet), 1) if row["id"] in spoilt]
    found = sum(place <= 0.15 * len(examples) for place in places)
    table("Wrong labels", ["In the first 15%", "Their rows"], [[f"{found} of {len(spoilt)}", str(places)]])


def unanswerable(bench: Bench) -> None:
    """Trains with and without unanswerable copies, and scores all of SleepQA's test questions and their copies."""
    files = bench.files("SleepQA", 0, scored=500)
    plain = bench.train("no-copies", DISTILBERT, bench.files("SleepQA", 0), "--seed", 0, "--learning_rate", 3e-5)
    without = bench.evaluate("without-copies", plain, files[1])
    copies = bench.train("with-copies", DISTILBERT, files, "--seed", 0, "--add_unanswerable", 1)
    rows = [["Without", f"{result(without):.1f}", "0.0"]]
    rows.append(["With", f"{result(copies):.1f}", f"{result(copies, 'exact', 'eval_unanswerable'):.1f}"])
    table("Unanswerable copies", ["", "F1, answerable", "No answer to the copies, in percent"], rows)


def run_parts(description: str, functions: list, folder: Path) -> None:
    """Runs the functions that the command line names."""
    parts = {each.__name__: each for each in functions}
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--folder", type=Path, default=folder)
    flags = parser.parse_args()
    libraries.quiet_libraries()
    libraries.tune_libraries()
    start_log(0)
    for part in flags.parts:
        parts[part](Bench(flags.data.absolute(), flags.folder.absolute()))


if __name__ == "__main__":
    run_parts(__doc__, [recipes, rates, noise, unanswerable], Path("build/few-labels"))

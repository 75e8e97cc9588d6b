"""Measures reading documents, retrieval and drafted labels with DistilBERT's SQuAD model, and prints Markdown tables.

    python -m benchmarks.documents DATA words|retrieval|speed|parties|drafts

DATA holds nda/pdf/ and nda/expected.jsonl, beside what benchmarks.few_labels reads. What has finished is not run again.
"""

import csv
import json
import random
import re
import time
import tracemalloc
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.few_labels import DISTILBERT, Bench, result, run_parts, write
from benchmarks.tables import table
from squad_job import Collection, Predictor, cli, read_examples

GENERATOR = "google/flan-t5-base"
SCORED, TIMED, DRAFTED = 400, 40, 120
PARTIES = "Who are the parties to this agreement?"


def contracts(bench: Bench) -> list[dict]:
    """Lists the reference text and the labelled values of each contract, with its `path` and `our_text`."""
    documents = Collection(bench.data / "nda/pdf").documents
    listed = [json.loads(line) for line in (bench.data / "nda/expected.jsonl").read_text().splitlines()]
    paths = [str(bench.data / "nda/pdf" / each["file"]) for each in listed]
    return [each | {"path": path, "our_text": documents[path].text} for each, path in zip(listed, paths, strict=True)]


def words(bench: Bench) -> None:
    """Counts the words of the contracts' reference text that our text has, as often as it has them."""
    found = total = 0
    for each in contracts(bench):
        ours, theirs = (Counter(re.findall(r"\w+", each[name].lower())) for name in ("our_text", "text"))
        found, total = found + (ours & theirs).total(), total + theirs.total()
    table("Reading PDFs", ["Words", "Read"], [[f"{total:,}", f"{found / total:.1%}"]])


def paragraphs(bench: Bench, name: str) -> list[str]:
    return list(dict.fromkeys(each.context for each in read_examples(bench.data / "squad" / name)))


def as_folder(folder: Path, texts: list[str]) -> Path:
    folder.mkdir(exist_ok=True)
    for number, text in enumerate(texts):
        (folder / f"p{number}.txt").write_text(text)
    return folder


def dev_questions(bench: Bench, count: int) -> list:
    """Returns the first questions of a fixed shuffle. The ranking was tuned on its last 250."""
    examples = read_examples(bench.data / "squad/dev-v1.1.json")
    return random.Random(0).sample(examples, len(examples))[:count]


def retrieval(bench: Bench) -> None:
    """Scores questions on their own paragraphs, and on all the paragraphs of SQuAD's dev set."""
    folder = as_folder(bench.folder / "paragraphs", paragraphs(bench, "dev-v1.1.json"))
    write(file := bench.folder / "squad-questions.jsonl", dev_questions(bench, SCORED))
    own = bench.evaluate("own-paragraphs", DISTILBERT, file)
    found = bench.evaluate("all-paragraphs", DISTILBERT, file, "--context_file", folder)
    cells = [f"{each:.1f}" for each in (result(own), result(found), result(found, "retrieval_recall"))]
    table("Retrieval", ["F1, own paragraph", "F1, collection", "Recall"], [cells])


def speed(bench: Bench) -> None:
    """Times indexing and single questions, with the dev set's paragraphs and with ten times as many."""
    dev = paragraphs(bench, "dev-v1.1.json")
    sizes = [dev, [*dev, *paragraphs(bench, "train-v1.1.rebuilt.json")][: 10 * len(dev)]]
    collections, seconds, peaks = [], [], []
    Collection({"a": "Warm up. " * 10_000})
    for texts in sizes:
        named = {f"p{number}": text for number, text in enumerate(texts)}
        seconds.append(np.median([seconds_of(partial(Collection, named)) for _ in range(3)]))
        tracemalloc.start()
        collections.append(Collection(named))
        peaks.append(tracemalloc.get_traced_memory()[1] / 1e6)
        tracemalloc.stop()
    answer, times = Predictor(DISTILBERT), []
    for each in dev_questions(bench, TIMED):
        calls = [partial(answer.across_documents, each.question, collection) for collection in collections]
        times.append([seconds_of(call) for call in (partial(answer, each.question, each.context), *calls)])
    own, *asked = 1000 * np.mean(times, 0)
    rows = [["Its own paragraph", f"{own:.0f}", "", ""]]
    for texts, ms, index, peak in zip(sizes, asked, seconds, peaks, strict=True):
        of_index = f"{index:.2f} ({index / seconds[0]:.1f}×)", f"{peak:.0f} ({peak / peaks[0]:.1f}×)"
        rows.append([f"{len(texts):,} paragraphs", f"{ms:.0f} ({ms / own:.1f}×)", *of_index])
    table("Speed", ["Asked of", "A question, ms", "Indexing, s", "Its peak memory, MB"], rows)


def seconds_of(call) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def parties(bench: Bench) -> None:
    """Cross-validates on the contracts in which every labelled party can be found, whatever its case and commas."""
    rows = []
    for each in contracts(bench):
        patterns = (r"\W*".join(re.findall(r"\w+", name)) for name in each["values"].get("party", ()))
        found = [re.search(rf"\b{pattern}\b", each["our_text"], re.IGNORECASE) for pattern in patterns]
        if found and all(found):
            rows += [(each["path"], PARTIES, name[0]) for name in found]
    with (sheet := bench.folder / "parties.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("document", "question", "answer"), *rows])
    flags = ["--multi_span", "--folds", 3, "--negative_ratio", 2, "--max_seq_length", 192, "--doc_stride", 32]
    output = bench.run(
        "parties", "train", "--model", DISTILBERT, "--train_file", sheet, *flags, "--learning_rate", 1e-4
    )
    row = [str(result(output, "total")), *against_start(output, "span_overlap_f1")]
    table("The parties, overlap F1", ["Contracts", "Before", "After", "Change"], [row])


def drafts(bench: Bench) -> None:
    """Trains on uncorrected drafts about a domain's passages, and scores on people's questions about other ones."""
    rows = []
    for domain in ("SleepQA", "PolicyQA"):
        labelled, scored = bench.files(domain, 0)
        texts = list(dict.fromkeys(each.context for each in read_examples(labelled)))
        sheet = bench.folder / f"draft-{domain}" / "draft.csv"
        if not sheet.exists():
            flags = ["--model", DISTILBERT, "--generator", GENERATOR, "--max_questions", DRAFTED]
            flags += [
                "--context_file",
                as_folder(bench.folder / f"{domain}-texts", texts),
                "--output_dir",
                sheet.parent,
            ]
            cli.dispatch(["draft", *map(str, flags), "--fsx_prefix", str(bench.folder), "--precision", "fp32"])
        output = bench.train(f"drafted-{domain}", DISTILBERT, (sheet, scored))
        rows.append([domain, str(len(read_examples(sheet))), *against_start(output, "f1")])
    table("Uncorrected drafts, F1", ["Domain", "Rows", "Before", "After", "Change"], rows)


def against_start(output: Path, name: str) -> list[str]:
    score = result(output, "against_start", "train")[name]
    return [f"{score['a']:.1f}", f"{score['b']:.1f}", "{difference:+.1f} ({low:+.1f} to {high:+.1f})".format(**score)]


if __name__ == "__main__":
    run_parts(__doc__, [words, retrieval, speed, parties, drafts], Path("build/documents"))

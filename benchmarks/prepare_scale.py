"""Measures the time and memory that a run takes to prepare a SQuAD file, and a copy that is ten times as large.

Each size gets a new process and an empty cache. Memory is the process's peak, TensorFlow included.
"""

import argparse
import json
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from squad_job import demo
from squad_job.config import Config
from squad_job.distributed import joining
from squad_job.runtime import libraries


def write_copies(source: Path, target: Path, copies: int) -> None:
    """Every copy's contexts and ids differ, so none is tokenized only once."""
    articles = json.loads(source.read_bytes())["data"]
    with target.open("w") as file:
        file.write('{"data": [')
        for copy in range(copies):
            for number, article in enumerate(articles):
                paragraphs = [
                    {"context": f"{p['context']} {copy}", "qas": [qa | {"id": f"{qa['id']}-{copy}"} for qa in p["qas"]]}
                    for p in article["paragraphs"]
                ]
                file.write(("," if copy or number else "") + json.dumps({"paragraphs": paragraphs}))
        file.write("]}")


def prepare(config: Config) -> dict[str, Any]:
    libraries.quiet_libraries()
    libraries.tune_libraries()
    joining.start()
    from squad_job.data.question_sets import Questions, QuestionSets
    from squad_job.data.selection import select_examples
    from squad_job.inference.caveats import with_caveats
    from squad_job.model.source import open_source
    from squad_job.tasks.extractive.task import Extractive

    task = Extractive(open_source(config), config)
    began, cpu_began = time.perf_counter(), time.process_time()
    selection = select_examples(config, training=True)
    questions = Questions(lambda: selection, QuestionSets.of(selection), config, task.windowing)
    questions.start_tokenizing()
    data = with_caveats(questions.open(questions.wait()), task, trained_on=set())
    return {
        "windows": len(data.train.windows),
        "seconds": round(time.perf_counter() - began, 1),
        "cpu_seconds": round(time.process_time() - cpu_began, 1),
        "peak_gb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_copies(options.file, large := Path(folder) / "large.json", 10)
        for label, file in (("1x", options.file), ("10x", large)):
            config = Config(
                model_name_or_path=options.model,
                train_file=(str(file),),
                validation_file=(str(Path(demo.__file__).with_name("dev.json")),),
                fsx_prefix=folder,
            )
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                print(json.dumps({"size": label} | process.submit(prepare, config).result()), flush=True)


if __name__ == "__main__":
    main()

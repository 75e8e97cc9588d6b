"""Times `Predictor` on the start of a document and on ten times as much, in turns.

python -m benchmarks.document_length MODEL FILE
"""

import argparse
import time

from squad_job.runtime import libraries

libraries.quiet_libraries()
libraries.tune_libraries()

from benchmarks.tables import cpu_name, ratios, spread, table  # noqa: E402
from squad_job import Predictor, read_examples  # noqa: E402


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.document_length", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("file", help="of questions. The one with the longest context is taken")
    parser.add_argument("--top_k", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()

    example = max(read_examples(flags.file), key=lambda each: len(each.context))
    answer, tenth = Predictor(flags.model, top_k=flags.top_k), len(example.context) // 10
    answer(example.question, example.context[:tenth])
    seconds: dict[int, list[float]] = {tenth: [], 10 * tenth: []}
    for _ in range(flags.rounds):
        for length, own in seconds.items():
            began = time.perf_counter()
            answer(example.question, example.context[:length])
            own.append(time.perf_counter() - began)
    rows = [[f"{n:,}", spread(own, " s"), spread(ratios(own, seconds[tenth]), "×")] for n, own in seconds.items()]
    table(f"One question to `{flags.model}`, on {cpu_name()}", ["Characters", "Time", "Against the tenth"], rows)


if __name__ == "__main__":
    main()

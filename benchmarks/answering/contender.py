"""One contender in a process of its own, as a user's program would be. It takes orders as JSON lines on stdin."""

import json
import statistics
import sys
import time


def load(kind: str, model: str):
    if kind == "ours":
        from squad_job import Predictor

        return Predictor(model)
    from transformers import pipeline

    return pipeline("question-answering", model, framework="pt", device="cpu")


def seconds_of(answer, **arguments) -> float:
    began = time.perf_counter()
    answer(**arguments)
    return time.perf_counter() - began


def main() -> None:
    answer = load(*sys.argv[1:])
    for line in sys.stdin:
        order = json.loads(line)
        if order.pop("one_at_a_time"):
            pairs = zip(order["question"], order["context"], strict=True)
            seconds = statistics.median(seconds_of(answer, question=q, context=c) for q, c in pairs)
        else:
            seconds = seconds_of(answer, **order)
        print(seconds, flush=True)


if __name__ == "__main__":
    main()

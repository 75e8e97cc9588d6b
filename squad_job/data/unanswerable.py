"""Makes unanswerable questions, by putting answered ones to similar contexts that lack their answers."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

from squad_job.data.bm25 import Bm25Index, ranked
from squad_job.data.examples import Example
from squad_job.data.overlap import normalized
from squad_job.runtime import watchdog

COPIES = "unanswerable"  # the name of the set in which the held-out questions' copies are scored


def unanswerable_copies(examples: Sequence[Example], ratio: float) -> list[Example]:
    """Returns up to `ratio` copies of each answered question, on the most similar of these examples' other contexts.

    A context is passed over if it holds one of the question's answers, or if the data already asks that question of it.
    """
    contexts = list({normalized(example.context): example for example in examples}.items())
    answers: dict[str, set[str]] = defaultdict(set)  # by question
    asked_of: dict[str, set[str]] = defaultdict(set)
    for example in examples:
        answers[normalized(example.question)].update(normalized(answer.text) for answer in example.answers)
        asked_of[normalized(example.question)].add(normalized(example.context))
    index, copies = Bm25Index([text for text, _ in contexts]), []
    for number, example in enumerate(each for each in examples if each.answers):
        question, wanted = normalized(example.question), math.ceil((number + 1) * ratio) - math.ceil(number * ratio)
        if not wanted or len(asked_of[question]) == len(contexts):
            continue
        best_first = (contexts[place] for place in ranked(index.scores(example.question)))
        others = (pair for pair in best_first if pair[0] not in asked_of[question])
        lacking = (pair for pair in others if not any(answer in pair[0] for answer in answers[question]))
        for count, (text, other) in enumerate(islice(lacking, wanted), 1):
            asked_of[question].add(text)
            copies.append(Example(f"{example.id}#unanswerable{count}", example.question, other.context, is_copy=True))
        watchdog.progress()
    return copies

"""Runs beam search as transformers' `generate` does at its defaults. With one beam it is greedy."""

from collections.abc import Collection
from itertools import groupby
from typing import NamedTuple

from squad_job.model.generation import Advance, Choices
from squad_job.runtime import watchdog


class Beam(NamedTuple):
    question: int
    tokens: tuple[int, ...] = ()
    log_probability: float = 0.0
    parent: int = 0  # the row that it continues

    @property
    def score(self) -> float:
        return self.log_probability / len(self.tokens)


def beam_search(
    choices: Choices, advance: Advance, *, beams: int, max_new_tokens: int, end_ids: Collection[int]
) -> list[list[Beam]]:
    """Returns each question's finished beams, best first.

    `advance(parents, tokens)` appends a token to each of those rows, drops the others, and returns the next choices.
    """
    finished: list[list[Beam]] = [[] for _ in choices[0]]
    running = [Beam(question) for question in range(len(finished))]
    while True:
        rows = zip(running, choices[0].tolist(), choices[1].tolist(), strict=True)
        longer = [
            Beam(beam.question, (*beam.tokens, token), beam.log_probability + log_probability, row)
            for row, (beam, log_probabilities, tokens) in enumerate(rows)
            for log_probability, token in zip(log_probabilities, tokens, strict=True)
        ]
        running = []
        for question, own in groupby(longer, key=lambda beam: beam.question):
            best = sorted(own, key=lambda beam: -beam.log_probability)[: 2 * beams]
            ended = [beam for beam in best if beam.tokens[-1] in end_ids or len(beam.tokens) == max_new_tokens]
            done = finished[question] + [beam for beam in best[:beams] if beam in ended]
            finished[question] = done = sorted(done, key=lambda beam: -beam.score)[:beams]
            unfinished = [beam for beam in best if beam not in ended][:beams]
            if unfinished and (len(done) < beams or unfinished[0].score > done[-1].score):
                running += unfinished
        if not running:
            return finished
        choices = advance([beam.parent for beam in running], [beam.tokens[-1] for beam in running])
        watchdog.progress()

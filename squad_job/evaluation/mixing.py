"""Combines several models' logits into one prediction, and finds the weights that do that best."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from squad_job import watchdog
from squad_job.data.examples import Example
from squad_job.evaluation.decoding import Prediction, decode_one, rank
from squad_job.evaluation.saved_logits import SavedLogits

_FITTING_ROUNDS = 10


@dataclass(frozen=True)
class Mixer:
    """Members that share windows average their logits. Such groups then average their spans' probabilities."""

    members: Sequence[SavedLogits]
    asked: Sequence[Example]  # all the questions that it will be given
    n_best_size: int
    max_answer_length: int
    allow_null: bool

    def predict(self, examples: Sequence[Example], weights: Sequence[float]) -> list[Prediction]:
        groups = [kept for group in self._groups if (kept := [number for number in group if weights[number]])]
        by_group = [self._of_group(examples, group, [weights[number] for number in group]) for group in groups]
        if len(groups) == 1:
            return by_group[0]
        shares = [sum(weights[number] for number in group) for group in groups]
        return [self._of_spans(e.context, own, shares) for e, *own in zip(examples, *by_group, strict=True)]

    @cached_property
    def _groups(self) -> list[list[int]]:
        groups = defaultdict(list)
        for number, member in enumerate(self.members):
            layout = hashlib.sha256()
            for window in (window for own in member.of(self.asked) for window in own):
                layout.update(f"{window.position} {window.logits.shape}".encode() + window.offsets.tobytes())
            groups[layout.digest()].append(number)
        return list(groups.values())

    def _of_group(self, examples: Sequence[Example], group: list[int], weights: list[float]) -> list[Prediction]:
        shares = (np.array(weights) / sum(weights)).astype(np.float32)[:, None, None]
        predictions = []
        for example, *by_member in zip(examples, *(self.members[n].of(examples) for n in group), strict=True):
            windows = [
                alike[0]._replace(logits=(shares * [window.logits for window in alike]).sum(0))
                for alike in zip(*by_member, strict=True)
            ]
            predictions.append(
                decode_one(example.context, windows, self.n_best_size, self.max_answer_length, self.allow_null)
            )
        watchdog.progress()
        return predictions

    def _of_spans(self, context: str, predictions: Sequence[Prediction], shares: list[float]) -> Prediction:
        """A span that is not among a group's best has no probability there. Each logit is half its logarithm."""
        logs: dict[tuple[int | None, int | None], float] = defaultdict(lambda: -np.inf)
        for prediction, share in zip(predictions, shares, strict=True):
            scores = np.array([answer.start_logit + answer.end_logit for answer in prediction.n_best])
            scores += np.log(share / sum(shares)) - np.logaddexp.reduce(scores)
            for answer, score in zip(prediction.n_best, scores.tolist(), strict=True):
                logs[answer.start, answer.end] = float(np.logaddexp(logs[answer.start, answer.end], score))
        null = logs.pop((None, None), 0.0)
        spans = np.array([[*span, log / 2, log / 2] for span, log in logs.items()], np.float64).reshape(-1, 4)
        return rank(context, spans, [null / 2] * 2, self.n_best_size, self.allow_null)


def fit_weights(score: Callable[[Sequence[float]], float], members: int) -> list[float]:
    """Caruana's ensemble selection: each round adds the member that helps most, which may be one already there.

    Equal weights stand unless another mix beats them.
    """
    score = cache(score)

    def shares(counts: np.ndarray) -> tuple[float, ...]:
        return tuple((counts / counts.sum()).tolist())

    counts, mixes = np.zeros(members), [shares(np.ones(members))]
    for _ in range(_FITTING_ROUNDS):
        counts = max((counts + one for one in np.eye(members)), key=lambda more: score(shares(more)))
        mixes.append(shares(counts))
    return list(max(mixes, key=score))

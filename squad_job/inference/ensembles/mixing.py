"""Combines several models' logits into one prediction, and finds the weights that do that best."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from squad_job.data.examples import Example
from squad_job.evaluation.decoding import Limits, Prediction, WindowLogits, decode_one, rank
from squad_job.inference.ensembles.saved_logits import SavedLogits, question_key
from squad_job.runtime import watchdog

_FITTING_ROUNDS = 10


@dataclass(frozen=True)
class Mixer:
    """Members with the same windows of a question average their logits. Such groups average spans' probabilities."""

    members: Sequence[SavedLogits]
    limits: Limits

    def predict(self, examples: Sequence[Example], weights: Sequence[float]) -> list[Prediction]:
        watchdog.progress()
        return [self._predict(example, weights) for example in examples]

    def _predict(self, example: Example, weights: Sequence[float]) -> Prediction:
        key, groups = question_key(example), defaultdict(list)
        for member, weight in zip(self.members, weights, strict=True):
            if weight:
                windows = member.by_key[key]
                layout = tuple((each.position, each.logits.shape, each.offsets.tobytes()) for each in windows)
                groups[layout].append((weight, windows))
        predictions = [self._of_logits(example.context, *zip(*group, strict=True)) for group in groups.values()]
        shares = [sum(weight for weight, _ in group) for group in groups.values()]
        return predictions[0] if len(groups) == 1 else self._of_spans(example.context, predictions, shares)

    def _of_logits(self, context: str, weights: Sequence[float], by_member: Sequence[list[WindowLogits]]) -> Prediction:
        shares = (np.array(weights) / sum(weights)).astype(np.float32)[:, None, None]
        windows = [
            alike[0]._replace(logits=(shares * [window.logits for window in alike]).sum(0))
            for alike in zip(*by_member, strict=True)
        ]
        return decode_one(context, windows, self.limits)

    def _of_spans(self, context: str, predictions: Sequence[Prediction], shares: list[float]) -> Prediction:
        """A span that is not among a group's best has no probability there. Each logit is half its logarithm."""
        logs: dict[tuple[int | None, int | None], float] = defaultdict(lambda: -np.inf)
        for prediction, share in zip(predictions, shares, strict=True):
            scores = np.array([answer.strength for answer in prediction.candidates])
            scores += np.log(share / sum(shares)) - np.logaddexp.reduce(scores)
            for answer, score in zip(prediction.candidates, scores.tolist(), strict=True):
                logs[answer.start, answer.end] = float(np.logaddexp(logs[answer.start, answer.end], score))
        null = logs.pop((None, None), 0.0)
        spans = np.array([[*span, log / 2, log / 2] for span, log in logs.items()], np.float64).reshape(-1, 4)
        mixed = partial(rank, context, spans, [null / 2] * 2)
        if (self.limits.top_k or 1) == 1:
            return mixed(self.limits)
        return replace(mixed(self.limits), elsewhere=mixed(self.limits._replace(n_best_size=len(spans) + 1)).n_best)


def fit_weights(score: Callable[[tuple[float, ...]], float], members: int) -> list[float]:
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
    return list(mixes[np.argmax([score(mix) for mix in mixes])])

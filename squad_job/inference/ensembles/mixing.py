"""Combines several models' logits into one prediction, and finds the weights that do that best."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from squad_job.data.examples import Example
from squad_job.evaluation.predictions import Answer, Prediction
from squad_job.inference.ensembles.files import SavedLogits, question_key
from squad_job.runtime import watchdog
from squad_job.tasks.extractive.decoding import Limits, WindowLogits, decode_one, rank

_FITTING_ROUNDS = 10


@dataclass(frozen=True)
class Mixer:
    """Averages the logits of members that have the same windows, and then the span probabilities of such groups."""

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
        """Ranks spans by mean probability, as if each logit were half of its log. --top_k changes none of the best."""
        logs = _mixed_logs(predictions, shares, lambda prediction: prediction.n_best)
        null = logs.pop((None, None), 0.0)
        spans = np.array([[*span, log / 2, log / 2] for span, log in logs.items()], np.float64).reshape(-1, 4)
        mixed = rank(context, spans, [null / 2] * 2, self.limits)
        if (self.limits.top_k or 1) == 1:
            return mixed
        best, further = mixed.n_best[0], []
        for (start, end), log in _mixed_logs(predictions, shares, lambda prediction: prediction.candidates).items():
            if start is not None:
                log = min(log, mixed.best_span.strength)
                further.append(Answer(context[start:end], start, end, log / 2, log / 2, 0).on_the_scale_of(best))
        return replace(mixed, elsewhere=further)


def _mixed_logs(
    predictions: Sequence[Prediction], shares: list[float], answers_of: Callable[[Prediction], list[Answer]]
) -> dict[tuple[int | None, int | None], float]:
    """Returns the log of each span's mean probability, which counts as 0 in a group that does not list it."""
    logs: dict[tuple[int | None, int | None], float] = {}
    for prediction, share in zip(predictions, shares, strict=True):
        scale = math.log(share / sum(shares)) - np.logaddexp.reduce([answer.strength for answer in prediction.n_best])
        for answer in answers_of(prediction):
            span = answer.start, answer.end
            logs[span] = float(np.logaddexp(logs.get(span, -math.inf), answer.strength + scale))
    return logs


def fit_weights(score: Callable[[tuple[float, ...]], float], members: int) -> list[float]:
    """Finds weights by Caruana's ensemble selection: each round adds the member that helps most, even again.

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

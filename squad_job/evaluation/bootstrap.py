"""Bootstraps 95% confidence intervals. A context's questions are correlated, so whole contexts are resampled."""

import math
from collections.abc import Callable, Sequence

import numpy as np

_RESAMPLES = 10_000
_DRAWS_AT_ONCE = 2_000_000


def intervals(
    values: np.ndarray,
    contexts: Sequence[str],
    resamples: int = _RESAMPLES,
    figures: Callable[[np.ndarray], np.ndarray] = lambda means: means,
) -> list[tuple[float, float]]:
    """Returns an interval for each of `figures(column means of values [questions, columns])`. Needs two contexts."""
    _, groups = np.unique(contexts, return_inverse=True)
    sums = [np.bincount(groups, column) for column in values.T]
    sizes, random = np.bincount(groups), np.random.RandomState(0)
    count, means = len(sizes), []
    at_once = max(_DRAWS_AT_ONCE // count, 1)
    for done in range(0, resamples, at_once):
        drawn = random.randint(count, size=(min(at_once, resamples - done), count))
        means.append(np.array([each[drawn].sum(1) for each in sums]) / sizes[drawn].sum(1))
    tail = _tail(count)
    return [(low, high) for low, high in np.quantile(figures(np.concatenate(means, 1)), [tail, 1 - tail], 1).T.tolist()]


def _tail(count: int) -> float:
    """Returns the tail to cut off at each end. It is below 2.5%, by Student's t, or few contexts would undercover."""
    from scipy.special import ndtr, stdtrit

    return ndtr(stdtrit(count - 1, 0.025) * math.sqrt(count / (count - 1)))

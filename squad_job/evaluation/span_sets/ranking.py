"""Computes AUPR and precision at a given recall, by the rules of CUAD's official scorer."""

from collections.abc import Mapping, Sequence

import numpy as np

from squad_job.data.examples import Example
from squad_job.evaluation.scoring import without_marker

_THRESHOLDS = np.array([*np.arange(0.99, 0, -0.01), 0.001, 0])
_PLAIN = str.maketrans({"/": " "} | dict.fromkeys(".,;:"))
_MIN_JACCARD = 0.5


def ranking_scores(examples: Sequence[Example], candidates: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Returns AUPR and precision at 80% and 90% recall, in percent. `candidates` maps each text to its probability."""
    found, spurious = [], []  # the probability with which each true span is found, and that of each false one
    for example, own in zip(examples, candidates, strict=True):
        texts = [text for text in own if without_marker(text, example)]
        matches, probabilities = _matches(example, texts), np.array([own[text] for text in texts], float)
        found += np.where(matches, probabilities, 0).max(1, initial=0).tolist()
        spurious += probabilities[~matches.any(0)].tolist()
    hits, misses = (len(each) - np.searchsorted(sorted(each), _THRESHOLDS, "right") for each in (found, spurious))
    recalls = np.append(0, hits / max(len(found), 1))
    precisions = np.append(1, hits / np.maximum(hits + misses, 1))
    precisions = np.maximum.accumulate(precisions[::-1])[::-1]  # the best at that recall or above
    scores = {"aupr": np.diff(recalls) @ (precisions[1:] + precisions[:-1]) / 2}
    for target in (80, 90):  # The official scorer leaves the lowest threshold out of these.
        scores[f"precision_at_{target}_recall"] = precisions[:-1][recalls[:-1] >= target / 100].max(initial=0)
    return {name: 100 * float(value) for name, value in scores.items()}


def _matches(example: Example, texts: list[str]) -> np.ndarray:  # [true spans, texts]
    truths = [answer.text for answer in example.answers]
    words = {text: set(text.translate(_PLAIN).lower().split(" ")) for text in (*truths, *texts) if truths}
    may_be_longer = "Parties" in example.id  # CUAD's question about a contract's parties

    def is_match(truth: str, text: str) -> bool:
        shared = len(words[truth] & words[text]) / len(words[truth] | words[text])
        return shared >= _MIN_JACCARD or (may_be_longer and truth in text)

    return np.array([[is_match(truth, text) for text in texts] for truth in truths], bool).reshape(
        len(truths), len(texts)
    )

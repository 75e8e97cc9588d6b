"""Scores sets of answers by MultiSpanQA's span F1, and their ranking by the rules of CUAD's official scorer."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from squad_job.data.examples import Example, with_answers_together
from squad_job.errors import InputError, clipped
from squad_job.evaluation.score_files import check_predictions, read_by_id
from squad_job.evaluation.scoring import Rules, SpanCounts, summarise, without_marker

_THRESHOLDS = np.array([*np.arange(0.99, 0, -0.01), 0.001, 0])
_PLAIN = str.maketrans({"/": " "} | dict.fromkeys(".,;:"))
_MIN_JACCARD = 0.5


def span_scores(counts: Sequence[SpanCounts]) -> dict[str, float]:
    """Returns the micro-averaged exact and overlap precision, recall and F1, in percent."""
    return {name: 100 * float(share) for name, share in SpanCounts(*np.sum(counts, 0)).shares().items()}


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

    matches = [is_match(truth, text) for truth in truths for text in texts]
    return np.array(matches, bool).reshape(len(truths), len(texts))


def score_span_sets(
    examples: Sequence[Example],
    predictions_file: Path,
    threshold: float | None,
    language: str,
    markers: Collection[str],
) -> dict[str, float]:
    """Scores a file of predictions. Each is a text, a list of texts, or a list of {text, probability}."""
    examples, given = with_answers_together(examples), read_by_id(predictions_file, str | list, "a list of answers")
    check_predictions(examples, given, predictions_file, language)
    by_id = {each.id: _candidates(given.get(each.id, []), predictions_file, each.id) for each in examples}
    candidates = [{t: p for t, p in own.items() if t.strip() not in ("", *markers)} for own in by_id.values()]
    kinds = {probability is None for own in candidates for probability in own.values()}
    if True in kinds and (False in kinds or threshold is not None):
        raise InputError(
            f"{predictions_file} has answers with no probability. Give one to every answer, or else to none and drop "
            "any --span_threshold."
        )
    counts = []
    for example, own in zip(examples, candidates, strict=True):
        found = SpanCounts.of(example, (text for text in own if not threshold or own[text] >= threshold), language)
        counts.append(found if example.id in given else SpanCounts(found.given, found.true, 0, 0, 0))
    scores = summarise(examples, [each.score for each in counts], Rules.of(examples, False, language))
    return scores | span_scores(counts) | ({} if True in kinds else ranking_scores(examples, candidates))


def _candidates(given: str | list[Any], path: Path, question_id: str) -> dict[str, Any]:
    """Maps each text to its probability, or None. If a text repeats, the later wins, as in CUAD's scorer."""
    candidates = {}
    for item in [given] if isinstance(given, str) else given:
        text, probability = (item.get("text"), item.get("probability")) if isinstance(item, dict) else (item, None)
        is_valid = probability is None or (type(probability) in (int, float) and 0 <= probability <= 1)
        if not (isinstance(text, str) and is_valid):
            raise InputError(
                f"In {path}, {clipped(question_id)!r} has the answer {item!r:.60}. Give a text, or an object with a "
                "text and a probability from 0 to 1."
            )
        candidates[text] = probability
    return candidates

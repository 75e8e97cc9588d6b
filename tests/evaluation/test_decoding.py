import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from squad_job.config.groups import WindowSettings
from squad_job.data.examples import Example, Span
from squad_job.data.tokens import TextEncoder
from squad_job.data.windows import make_windows
from squad_job.evaluation.decoding import Answer, Limits, Prediction, decode
from squad_job.evaluation.documents import pooled
from squad_job.evaluation.results import SpanResults
from tests import tiny

# Two windows: [CLS] a [SEP] b c d e [SEP], and [CLS] a [SEP] d e f g [SEP].
EXAMPLE = Example("q", "a", "B c  d e f g", (Span("c", 2),))


def predict(*peaks, example=EXAMPLE, logits=None, **options):
    """Each peak is (window, 0 for start or 1 for end, position, logit)."""
    windows = make_windows(
        [example], TextEncoder(tiny.tokenizer()), WindowSettings(max_seq_length=8, doc_stride=2, max_query_length=8)
    )
    logits = np.zeros((len(windows), 2, 8), np.float32) if logits is None else logits
    for *place, value in peaks:
        logits[tuple(place)] = value
    options = {"n_best_size": 20, "max_answer_length": 30, "allow_null": False} | options
    return decode([example], windows, logits, Limits(**options))[0]


def test_an_answer_is_an_exact_slice_of_the_context():
    answer = predict((0, 0, 3, 5), (0, 1, 5, 5)).answer(0)
    assert (answer.text, answer.start, answer.end) == ("B c  d", 0, 6)


def test_no_answer_comes_from_the_question_or_a_special_token():
    elsewhere = [(0, side, position, 50) for side in (0, 1) for position in (0, 1, 2, 7)]
    assert predict(*elsewhere, (1, 0, 6, 1), (1, 1, 6, 1), n_best_size=1).answer(0).text == "g"


def test_the_null_score_is_the_lowest_of_the_windows():
    prediction = predict((0, 0, 0, 20), (1, 0, 0, 1), (1, 0, 5, 2), (1, 1, 5, 2), allow_null=True)
    assert prediction.null_odds == 1 - 4
    assert [prediction.answer(threshold).text for threshold in (0, -3, -3.1)] == ["f", "f", ""]


def test_the_best_span_stays_in_the_list_however_sure_the_null_is():
    prediction = predict((0, 0, 0, 90), (1, 0, 0, 90), (0, 0, 4, 1), (0, 1, 4, 1), allow_null=True, n_best_size=1)
    assert [answer.text for answer in prediction.n_best] == ["", "c"]


def test_there_is_an_answer_even_if_the_best_end_precedes_the_best_start():
    assert predict((0, 0, 6, 5), (0, 1, 3, 4), (1, 0, 6, 1), (1, 1, 3, 1), n_best_size=1).answer(0).text == "e"


def test_an_empty_context_gets_the_empty_answer():
    assert predict(example=Example("q", "a", " ")).answer(0).text == ""


@given(seed=st.integers(0, 9999), limit=st.integers(1, 4))
def test_the_answer_is_the_best_span_by_brute_force(seed, limit):
    logits = np.random.RandomState(seed).normal(size=(2, 2, 8)).astype(np.float32)
    pairs = [(w, s, e) for w in range(2) for s in range(3, 7) for e in range(s, min(s + limit, 7))]
    window, start, end = max(pairs, key=lambda pair: logits[pair[0], 0, pair[1]] + logits[pair[0], 1, pair[2]])
    prediction = predict(logits=logits, max_answer_length=limit)
    assert prediction.answer(0).text.split() == EXAMPLE.context.split()[2 * window + start - 3 : 2 * window + end - 2]
    assert len({(answer.start, answer.end) for answer in prediction.n_best}) == len(prediction.n_best)
    assert sum(answer.probability for answer in prediction.n_best) == pytest.approx(1)


@pytest.mark.parametrize("right", [True, False])
@pytest.mark.parametrize("null", [-9, 9])
def test_the_best_threshold_gives_the_best_score(right, null):
    example = EXAMPLE if right else Example("q", "a", EXAMPLE.context)
    prediction = predict((0, 0, 0, null), (1, 0, 0, null), (0, 0, 4, 1), (0, 1, 4, 1), allow_null=True)
    scores = SpanResults(examples=[example], predictions=[prediction], allow_null=True, threshold=0).scores
    assert scores["best_f1"] == 100
    assert (
        SpanResults(
            examples=[example], predictions=[prediction], allow_null=True, threshold=scores["best_f1_thresh"]
        ).scores["f1"]
        == 100
    )


@given(st.integers(0, 1000), st.integers(2, 9), st.sampled_from([1, 3, 20]))
def test_top_k_gives_the_best_spans_that_share_no_place_and_no_text(seed, count, n_best_size):
    words = list("bcdefghijklmnopqbcde")
    example, logits = Example("q", "a", " ".join(words)), np.random.RandomState(seed).normal(0, 3, (2, 24))
    logits[:, 9] += 20  # Most of the best spans are then shifted copies of this one.
    windows = make_windows([example], TextEncoder(tiny.tokenizer()), WindowSettings(max_seq_length=24, doc_stride=2))
    alone, listed = (decode([example], windows, [logits], Limits(n_best_size, 3, False, k)) for k in (None, count))
    found = SpanResults(examples=[example], predictions=listed, allow_null=False).top(listed[0], count)

    spans = [range(first, beyond) for first in range(20) for beyond in range(first + 1, min(first + 3, 20) + 1)]
    taken, expected = set(), []
    for span in sorted(spans, key=lambda span: -logits[0, 3 + span[0]] - logits[1, 3 + span[-1]]):
        if taken.isdisjoint(span) and (text := " ".join(words[span.start : span.stop])) not in expected:
            taken.update(span)
            expected.append(text)
    assert [answer.text for answer in found] == expected[:count]
    assert found[0] == alone[0].n_best[0]
    assert [answer.probability for answer in found] == sorted((answer.probability for answer in found), reverse=True)


def test_further_spans_take_no_share_of_the_probability_across_documents():
    def span(start, weight):
        return Answer(f"word{start}", start, start + 1, np.log(weight), 0, 0)

    both = pooled({"a": Prediction([span(0, 6)], 0, [span(5, 1)]), "b": Prediction([span(0, 2)], 0)})
    assert [each.document for each in both.candidates] == ["a", "b", "a"]
    assert [each.probability for each in both.candidates] == pytest.approx([6 / 8, 2 / 8, 1 / 8])

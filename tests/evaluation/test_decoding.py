import tracemalloc
from functools import cache
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from squad_job.config.groups import WindowSettings
from squad_job.data.documents.document import Document, Passage
from squad_job.data.examples import Example, Span
from squad_job.data.tokens import TextEncoder
from squad_job.evaluation.confidence import evidence_for
from squad_job.evaluation.predictions import Answer, Prediction, distinct, pooled
from squad_job.inference.ensembles.files import SavedLogits, question_key
from squad_job.inference.ensembles.mixing import Mixer
from squad_job.tasks.extractive import decoding
from squad_job.tasks.extractive.decoding import Limits, SpanResults, WindowLogits, decode, decode_one
from squad_job.tasks.extractive.windows import make_windows
from squad_job.tasks.multi_span.decoding import decode_sets
from tests import tiny

# Two windows: [CLS] a [SEP] b c d e [SEP], and [CLS] a [SEP] d e f g [SEP].
EXAMPLE = Example("q", "a", "B c  d e f g", (Span("c", 2),))


@cache
def windows_of(example, **sizes):
    return make_windows([example], TextEncoder(tiny.tokenizer()), WindowSettings(doc_stride=2, **sizes))


def predict(*peaks, example=EXAMPLE, logits=None, **options):
    """Each peak is (window, 0 for start or 1 for end, position, logit)."""
    windows = windows_of(example, max_seq_length=8, max_query_length=8)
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
    windows = windows_of(example, max_seq_length=24)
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


def across(by_document):
    return pooled([each.located_in(Passage.whole(Document(name, ""))) for name, each in by_document.items()])


def test_a_worse_matching_passage_loses_strength_but_its_no_answer_does_not():
    def prediction(span, null):
        return Prediction([Answer("pay", 8, 11, span, 0, 0.5), Answer("", None, None, null, 0, 0.5)], null - span)

    document = Document("a", "Members pay. Members pay.", page_starts=(0, 13))
    first, second = Passage(document, 0, 12), Passage(document, 13, 25, shortfall=100)
    both = pooled([prediction(3, 2).located_in(first), prediction(4, 1).located_in(second)])
    assert [(each.start, each.page) for each in both.n_best] == [(8, 1), (None, None), (21, 2)]
    assert both.null_odds == pytest.approx(1 - 3)


def test_further_spans_take_no_share_of_the_probability_across_documents():
    def span(start, weight):
        return Answer(f"word{start}", start, start + 1, np.log(weight), 0, 0)

    both = across({"a": Prediction([span(0, 6)], 0, [span(5, 1)]), "b": Prediction([span(0, 2)], 0)})
    assert [each.document for each in both.candidates] == ["a", "b", "a"]
    assert [each.probability for each in both.candidates] == pytest.approx([6 / 8, 2 / 8, 1 / 8])


def spans_by_brute_force(windows, most, max_length):
    """Lists the pairs of each window's `most` best starts and ends as (start, end, start logit, end logit)."""
    spans = []
    for position, offsets, logits in windows:
        offsets, (start_logits, end_logits) = offsets.tolist(), logits[:, position:].tolist()
        tokens = [number for number, (start, end) in enumerate(offsets) if start < end]
        starts, ends = (sorted(tokens, key=lambda n, own=own: -own[n])[:most] for own in (start_logits, end_logits))
        pairs = [(first, last) for first in starts for last in ends if 0 <= last - first < max_length]
        for first, last in pairs or zip(starts, starts, strict=True):
            spans.append((offsets[first][0], offsets[last][1], start_logits[first], end_logits[last]))
    return sorted(spans, key=lambda span: -span[2] - span[3])


@given(
    tokens=st.lists(st.sampled_from(["x", "y", "z", "", "again"]), max_size=24),
    size=st.integers(1, 12),
    step=st.integers(1, 12),
    seed=st.integers(0, 9999),
    levels=st.sampled_from([1, 3, 1000]),  # With few, many spans tie.
    limits=st.builds(
        Limits, st.integers(1, 40), st.integers(1, 14), st.just(False), st.integers(2, 30), st.just(False)
    ),
    block=st.sampled_from([3, 1000]),
)
def test_both_lists_of_spans_are_those_of_brute_force(tokens, size, step, seed, levels, limits, block):
    context, offsets, random = "", [], np.random.RandomState(seed)
    for token in tokens:  # The bytes of one character share its offsets.
        text = token.replace("again", "")
        offsets.append(offsets[-1] if token == "again" and offsets else (len(context), len(context + text)))
        context += text
    offsets = np.array(offsets, np.int32).reshape(-1, 2)
    windows = [
        WindowLogits(2, offsets[first : first + size], random.randint(levels, size=(2, size + 3)).astype("f") / 8)
        for first in range(0, len(tokens) + 1, min(step, size))
    ]
    with mock.patch.object(decoding, "_PAIRS_AT_ONCE", block):
        prediction = decode_one(context, windows, limits)

    best, apart = {}, {}
    for span in spans_by_brute_force(windows, limits.n_best_size, limits.max_answer_length):
        best.setdefault(span[:2], span)
    for span in spans_by_brute_force(windows, size, limits.max_answer_length):
        if all(span[1] <= other[0] or other[1] <= span[0] for other in apart.values()):
            apart.setdefault(context[span[0] : span[1]], span)
    for found, expected, count in (
        (prediction.n_best, best, limits.n_best_size),
        (prediction.elsewhere, apart, limits.top_k),
    ):
        spans = [(each.start, each.end, each.start_logit, each.end_logit) for each in found if each.text]
        assert spans == list(expected.values())[:count]


@pytest.mark.parametrize(("n_best_size", "top_k"), [(20, 2), (20, 10**30), (512, None)])
def test_decoding_needs_no_memory_for_every_span_of_every_window(n_best_size, top_k):
    context, random = "x " * 600, np.random.RandomState(0)
    offsets = np.arange(1200, dtype=np.int32).reshape(-1, 2)
    windows = [WindowLogits(4, offsets[n : n + 507], random.randn(2, 512).astype("f")) for n in range(94)]
    tracemalloc.start()
    try:
        decode_one(context, windows, Limits(n_best_size, 512, False, top_k, align_to_words=True))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 100e6  # Their 12 million spans take 390 MB.


def equally_likely(texts):
    spans = [Answer(text, 9 * n, 9 * n + len(text), 0, 0, 1 / len(texts)) for n, text in enumerate(texts)]
    return Prediction(spans, 0)


@pytest.mark.parametrize(
    ("texts", "chance"),
    [
        (["-", "-", "--", "_ _"], 1e-4),
        (["—", "—", "—", "— ."], 1e-4),
        (["。", "。", "、", "＿"], 1e-4),
        (["ー", "ー", "ـــ", "ـــ"], 1e-4),
        (["☐", "☐", "─", "\u200b"], 1e-4),
        (["$", "$", "%", "€"], 1 / 4),
    ],
)
def test_candidates_with_no_words_are_not_pooled_and_filler_gets_the_least_chance(texts, chance):
    alone = equally_likely(texts)
    across_documents = across({str(n): equally_likely([text]) for n, text in enumerate(texts)})
    for prediction in alone, across_documents:
        evidence = [evidence_for(answer, prediction) for answer in prediction.n_best]
        assert [each.kind for each in evidence] == ["best", "further", "further", "further"]
        assert [each.features[0] for each in evidence] == pytest.approx([np.log(chance / (1 - chance))] * 4)
    assert [answer.text for answer in distinct(alone.n_best, 4)] == list(dict.fromkeys(texts))


@pytest.mark.parametrize("word", ["mill", "7", "北", "A"])
def test_candidates_with_the_same_words_are_pooled(word):
    prediction = equally_likely([word, f"The {word}", f"{word.upper()}.", "-"])
    assert evidence_for(prediction.n_best[1], prediction).features[0] == pytest.approx(np.log(3 / 1))
    assert [answer.text for answer in distinct(prediction.n_best, 4)] == [word, "-"]


def pointing_at(marked):
    """Returns a context, and a window with a token for each character, whose logits favour the part in brackets."""
    context = marked.replace("[", "").replace("]", "")
    logits = np.zeros((2, len(context) + 1), np.float32)
    logits[0, marked.index("[") + 1] = logits[1, marked.index("]") - 1] = 9
    offsets = [(n, n + (character != " ")) for n, character in enumerate(context)]
    return context, [WindowLogits(1, np.array(offsets, np.int32), logits)]


@pytest.mark.parametrize(
    ("marked", "expected"),
    [
        ("They grow bar[ley] here", "barley"),
        ("[bar]ley", "barley"),
        ("(win[ter bar]ley).", "winter barley"),
        ("растёт яч[мен]ь тут", "ячмень"),
        ("το κρι[θ]άρι", "κριθάρι"),
        ("un [cafe]\u0301 noir", "cafe\u0301"),
        ("यह [भार]तीय है", "भारतीय"),
        ("in 19[69].", "1969"),
        ("costs 1,[024].50, or so", "1,024.50"),
        ("[Tesla]'s coil", "Tesla"),
        ("[İzmir]’de", "İzmir"),
        ("a [Paris]-based firm", "Paris"),
        ("他住在[北京]市", "北京"),
        ("由[NASA]发射", "NASA"),
        ("[東京]タワーです", "東京"),
        ("コン[ピュ]ータ", "ピュ"),
        ("เขาอยู่[กรุงเทพ]มหานคร", "กรุงเทพ"),
        ("그는 [서울]에서 산다", "서울"),
        ("ذهب ب[القطار] أمس", "القطار"),
        ("הוא ב[ירושלים]", "ירושלים"),
        ("ACGT" * 20 + "[TATA]" + "ACGT" * 20, "TATA"),
    ],
)
def test_an_answer_is_widened_to_whole_words_only_where_spaces_mark_them(marked, expected):
    context, windows = pointing_at(marked)
    plain, aligned = (decode_one(context, windows, Limits(20, 30, False, None, on)).best_span for on in (False, True))
    assert plain.text == marked[marked.index("[") + 1 : marked.index("]")]
    assert aligned.text == context[aligned.start : aligned.end] == expected


def test_every_candidate_of_a_model_and_of_an_ensemble_is_whole_words_and_listed_once():
    context, windows = pointing_at("oats bar[ley] rye")
    example, limits = Example("q", "a", context), Limits(200, 30, False, 9, align_to_words=True)
    others = [WindowLogits(1, np.array([[0, 2], [2, 4], [8, 11]], np.int32), np.zeros((2, 4), np.float32))]
    members = [SavedLogits("", "", {}, {question_key(example): own}) for own in (windows, others)]
    for prediction in decode_one(context, windows, limits), *Mixer(members, limits).predict([example], [3, 1]):
        texts = sorted(answer.text for answer in prediction.n_best)
        assert texts == ["barley", "barley rye", "oats", "oats barley", "oats barley rye", "rye"]
        assert [answer.text for answer in distinct(prediction.candidates, 9)] == ["barley", "oats", "rye"]


@pytest.mark.parametrize(("aligned", "expected"), [(False, "024"), (True, "1,024")])
def test_each_of_many_spans_is_whole_words(aligned, expected):
    example = Example("q", "a", "b 1,024 c")
    windows = windows_of(example, max_seq_length=16)
    logits = np.full((2, 16), -9.0)
    logits[1, 6:9] = 9
    (found,) = decode_sets([example], windows, [logits], Limits(1, 30, False, align_to_words=aligned))
    assert found.best_span.text == expected

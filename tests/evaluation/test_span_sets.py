import json
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from squad_job.cli import commands
from squad_job.config import Config
from squad_job.data.examples import Example, Span
from squad_job.data.tokens import TextEncoder
from squad_job.errors import InputError
from squad_job.evaluation.confidence import Calibration
from squad_job.evaluation.predictions import Answer, Prediction
from squad_job.evaluation.results import led_by_first
from squad_job.tasks.extractive.decoding import Limits
from squad_job.tasks.multi_span.decoding import decode_sets
from squad_job.tasks.multi_span.results import SpanSetResults, fit_threshold
from squad_job.tasks.multi_span.windows import TagWindowing, tagged_window_warnings
from tests import tiny

SMALL = Config(max_seq_length=24, doc_stride=6, n_best_size=5, max_answer_length=500)


def example_of(context, *texts, question="Who?", id_="q"):
    return Example(id_, question, context, tuple(Span(text, context.index(text)) for text in texts))


def windows_of(*examples):
    return TagWindowing(TextEncoder(tiny.tokenizer()), SMALL).make(examples)


def found_by_a_perfect_model(example):
    windows = windows_of(example)
    logits = [np.where(windows.tags(index) == 1, 9.0, -9.0) for index in range(len(windows))]
    (prediction,) = decode_sets([example], windows, logits, Limits(1000, 500, False))
    return sorted((each.start, each.text) for each in prediction.n_best if each.probability > 0.5)


def prediction_of(context, **probabilities):
    places = {text: (context.index(text), context.index(text) + len(text)) for text in probabilities}
    return Prediction([Answer(text, *places[text], 0, 0, p) for text, p in probabilities.items()], 0)


def results_of(example, probabilities, **settings):
    predictions = [prediction_of(example.context, **probabilities)]
    return SpanSetResults(examples=[example], predictions=predictions, allow_null=True, **settings)


def scores_of(tmp_path, rows, predictions, *flags):
    data, predicted = tmp_path / "data.jsonl", tmp_path / "predictions.json"
    data.write_text("\n".join(map(json.dumps, rows)))
    predicted.write_text(json.dumps(predictions))
    return commands.score([str(data), str(predicted), "--multi_span", *flags])


def test_the_scores_are_those_of_both_official_scorers(real_data):
    folder = real_data / "multispan"
    official = json.loads((folder / "scores.json").read_text())
    ours = commands.score(
        [str(folder / f"MultiSpanQA.{part}.json") for part in ("valid", "predictions")] + ["--multi_span"]
    )
    expected = {f"span_{key.replace('_match', '')}": v for key, v in official["MultiSpanQA.predictions.json"].items()}
    assert {key: ours[key] for key in expected} == pytest.approx(expected, abs=1e-6)

    contracts = real_data / "cuad" / "test.first5contracts.json"
    ours = commands.score([str(contracts), str(folder / "cuad.nbest.json"), "--multi_span"])
    expected = {key.replace("prec_", "precision_"): 100 * value for key, value in official["cuad.nbest.json"].items()}
    assert {key: ours[key] for key in expected} == pytest.approx(expected, abs=1e-6)


ROWS = [
    {"id": "both", "question": "Who pays?", "context": "Buyers and sellers pay.", "answers": ["Buyers", "sellers"]},
    {"id": "none", "question": "Who sings?", "context": "Buyers and sellers pay.", "answers": []},
]


def test_finding_only_the_first_answer_gets_no_full_marks(tmp_path):
    scores = scores_of(tmp_path, ROWS, {"both": "Buyers", "none": ""})
    assert (scores["HasAns_exact"], scores["NoAns_exact"], scores["span_exact_precision"]) == (0, 100, 100)
    recall = (1 + len("ers") / len("sellers")) / 2
    assert (scores["HasAns_f1"], scores["span_exact_recall"]) == pytest.approx((200 * recall / (1 + recall), 200 / 3))
    assert "aupr" not in scores


def test_a_missing_prediction_is_not_a_right_no_answer(tmp_path):
    assert scores_of(tmp_path, ROWS, {"both": ["sellers", "buyers."]})["exact"] == 50


def test_a_row_for_each_answer_scores_as_one_row_with_all(tmp_path):
    parted = [ROWS[0] | {"answers": ["Buyers"]}, ROWS[1], ROWS[0] | {"id": "again", "answers": ["sellers"]}]
    predictions = {"both": ["Buyers", "sellers"], "none": []}
    assert scores_of(tmp_path, parted, predictions) == scores_of(tmp_path, ROWS, predictions)


def test_a_threshold_decides_the_sets_but_not_the_ranking(tmp_path):
    likely = [{"text": text, "probability": p} for text, p in (("Buyers", 0.9), ("sellers", 0.6), ("pay", 0.2))]
    everything, some = (
        scores_of(tmp_path, ROWS, {"both": likely, "none": []}, *f) for f in ([], ["--span_threshold=.5"])
    )
    assert (everything["exact"], some["exact"], everything["aupr"], some["aupr"]) == (50, 100, 100, 100)


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        ([3], "has the answer 3"),
        ([{"text": "pay", "probability": 70}], "probability from 0 to 1"),
        ([{"answer": "pay"}], "has the answer"),
        (["Buyers", {"text": "pay", "probability": 0.7}], "answers with no probability"),
        (None, "list of answers"),
    ],
)
def test_malformed_predictions_are_named(tmp_path, answers, message):
    with pytest.raises(InputError, match=message):
        scores_of(tmp_path, ROWS, {"both": answers, "none": []})


def test_lists_without_the_flag_name_it(tmp_path):
    with pytest.raises(InputError, match="--multi_span"):
        scores_of(tmp_path, ROWS, {"both": ["Buyers"]}, "--multi_span=false")


@given(st.lists(st.tuples(st.integers(1, 25), st.booleans()), min_size=1, max_size=12))
def test_true_tags_decode_to_the_true_spans_however_windows_cut_them(pieces):
    """Spans may touch, or be longer than a window. Each word is several tokens."""
    context, answers = "", []
    for number, (length, is_answer) in enumerate(pieces):
        text = " ".join(f"x{number}z{word}" for word in range(length))
        answers += [Span(text, len(context))] * is_answer
        context += text + " "
    found = found_by_a_perfect_model(Example("q", "Who?", context, tuple(answers)))
    assert found == [(answer.start, answer.text) for answer in answers]


@given(st.integers(0, 1000), st.integers(1, 12))
def test_any_logits_give_whole_words_that_do_not_overlap(seed, longest):
    example = example_of("Buyers  pay 1250 qzx's ships, 北京市 and sellers pay. " * 4)
    windows, random = windows_of(example), np.random.RandomState(seed)
    logits = [random.normal(0, 4, (2, length)) for length in windows.lengths]
    (prediction,) = decode_sets([example], windows, logits, Limits(9, longest, False))
    spans = sorted(prediction.n_best, key=lambda answer: answer.start)
    assert 0 < len(spans) == len({answer.text for answer in spans}) <= 9
    assert all(one.end <= other.start for one, other in pairwise(spans))
    for answer in spans:
        assert example.context[answer.start : answer.end] == answer.text == answer.text.strip()
        for edge in (answer.start, answer.end):
            pair = example.context[edge - 1 : edge + 1]
            assert not (edge and pair.isascii() and pair.isalnum())


def test_odd_true_spans_each_get_a_defined_result_and_one_counted_warning():
    words = [f"x{number}" for number in range(300)]
    context = " ".join(words) + " "
    overlapping = example_of(context, "x1 x2 x3", "x3 x4", "x2", "x9 ")
    long = example_of(context, " ".join(words[10:60]), question="What?")
    crowded = Example("q", "Which?", context, tuple(Span(word, context.index(f"{word} ")) for word in words))
    assert [text for _, text in found_by_a_perfect_model(overlapping)] == ["x1 x2 x3 x4", "x9"]
    assert [text for _, text in found_by_a_perfect_model(long)] == [long.answers[0].text]
    assert [text for _, text in found_by_a_perfect_model(crowded)] == words
    repeated = example_of(context, "x7 x8", "x7 x8", question="Where?")
    first, second, third = tagged_window_warnings(windows_of(overlapping, long, crowded, repeated), SMALL)
    assert first.startswith("1 of 4 have answers that overlap")
    assert second.startswith("1 of 4 have an answer that is longer than a window")
    assert third.startswith("1 of 4 have more than --n_best_size 5 answers")
    assert "--n_best_size 300" in third


def test_the_threshold_parts_right_from_wrong_and_never_chooses_silence():
    context = "Buyers and sellers pay the fees."
    predicted = partial(prediction_of, context)
    answered, empty = example_of(context, "Buyers", "sellers"), example_of(context)
    ranked = [predicted(Buyers=0.3, sellers=0.2, fees=0.1), predicted(pay=0.05)]
    assert fit_threshold([answered, empty], ranked, "squad", allow_null=True) == pytest.approx(0.15)
    # The official score would be higher with no answers at all.
    mostly_wrong = [ranked[0], *[predicted(pay=0.6)] * 9]
    assert fit_threshold([answered, *[empty] * 9], mostly_wrong, "squad", allow_null=True) == pytest.approx(0.15)


def test_confidences_are_judged_on_the_spans_that_are_given():
    """This set's own best threshold would leave the wrong span out."""
    example = example_of("Buyers and sellers pay the fees.", "Buyers", "sellers")
    likely = {"Buyers": 0.9, "sellers": 0.6, "fees": 0.3}
    saved = Calibration("multi-span", {"one of many": {"intercept": 0.0}}, span_threshold=0.2)
    first = results_of(example_of("Buyers, sellers, fees.", *likely), likely)
    first = replace(first, examples=first.examples * 30, predictions=first.predictions * 30)
    later = led_by_first({"first": first, "later": results_of(example, likely)})["later"]
    fitted = first.fitting.calibration("model", "data")
    for found in (results_of(example, likely, calibration=saved).reliability(), later.reliability(fitted)):
        assert found.right.tolist() == [True, True, False]


def test_picking_a_contexts_marker_is_no_answer():
    context = "Buyers pay. CANNOTANSWER"
    assert results_of(example_of(context), {"CANNOTANSWER": 0.9}).scores["exact"] == 100
    scores = results_of(example_of(context, "Buyers"), {"CANNOTANSWER": 0.9, "Buyers": 0.8}).scores
    assert (scores["exact"], scores["span_exact_precision"], scores["aupr"]) == pytest.approx((100, 100, 100))

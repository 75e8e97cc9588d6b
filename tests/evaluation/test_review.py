"""The sheet of doubtful labels, and the verdict's sentence."""

import csv
import io
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from squad_job import Example, read_examples
from squad_job.data.examples import Span
from squad_job.evaluation.predictions import Answer, Prediction
from squad_job.evaluation.results import led_by_first
from squad_job.evaluation.review import Reviewed, review_sheet
from squad_job.evaluation.score_sheet import Origin
from squad_job.evaluation.verdict import against_start
from squad_job.runs.sheets import place_sheet
from squad_job.tasks.extractive.decoding import SpanResults
from squad_job.tasks.multi_span.results import SpanSetResults

TEXT = "The ferry leaves the north pier at seven, and the bus leaves at nine."


def labelled(name, *answers, context=TEXT):
    return Example(name, f"{name}?", context, tuple(Span(each, context.index(each)) for each in answers))


def predicting(context=TEXT, **shares):
    texts = {"" if key == "none" else key.replace("_", " "): share for key, share in shares.items()}
    places = {text: (context.index(text), context.index(text) + len(text)) if text else (None, None) for text in texts}
    answers = [Answer(text, *places[text], share, share, share) for text, share in texts.items()]
    return Prediction(answers, 5 * (texts.get("", 0) - 0.5))


def rows_of(results, folder):
    results.write(folder, "eval", Origin("model", "data", {}))
    return list(csv.DictReader(io.StringIO((folder / "eval_review.csv").read_text("utf-8-sig"))))


def test_a_wrong_label_comes_before_other_edges_and_a_trained_question_last(tmp_path):
    labels = {"seen": ["bus"], "right": ["seven"], "edges": ["at seven"], "second": ["nine"], "wrong": ["the bus"]}
    examples = [*(labelled(name, *answers) for name, answers in labels.items()), labelled("blank")]
    predictions = [predicting(seven=0.7, nine=0.25, none=0.05)] * len(examples)
    results = SpanResults(examples=examples, predictions=predictions, allow_null=True, seen=frozenset({"seen"}))
    rows = rows_of(results, tmp_path)
    assert [*rows[0]] == ["id", "question", "context", "answer", "answer_start", "model_answer", "doubt"]
    assert [row["id"] for row in rows] == ["wrong", "blank", "second", "edges", "right", "seen"]
    assert [row["doubt"] for row in rows if row["id"] != "edges"] == ["1.0", "0.95", "0.75", "0.3", ""]
    assert {row["model_answer"] for row in rows} == {"seven"}


def test_with_several_answers_a_missing_span_and_a_wrong_one_are_both_doubted(tmp_path):
    examples = [
        labelled("whole", "seven", "nine"),
        labelled("short", "seven"),
        labelled("over", "seven", "nine", "bus"),
    ]
    predictions = [predicting(seven=0.9, nine=0.8)] * 3
    rows = rows_of(SpanSetResults(examples=examples, predictions=predictions, allow_null=True), tmp_path)
    assert [(row["id"], row["doubt"]) for row in rows] == [("over", "1.0"), ("short", "0.8"), ("whole", "0.2")]


PIECES = [
    "=1+1",
    "-5",
    "+",
    "@x",
    "'",
    "'=",
    '"',
    ",",
    ";",
    "\n",
    "\r\n",
    "\t",
    " ",
    "007",
    "5",
    ".50",
    "%",
    "May ",
    "true",
    "[1]",
    "{a}",
    "(b)",
    "é",
    "x",
]
texts = st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join).filter(str.strip)


@given(rows=st.lists(st.tuples(texts, st.lists(texts, max_size=2), texts), min_size=1, max_size=3))
def test_the_sheet_reads_back_as_it_was_and_no_cell_is_a_formula(tmp_path_factory, rows):
    examples = [labelled("plain", "seven")]
    for number, (before, answers, question) in enumerate(rows):
        answers = [each.strip() for each in answers]
        starts = [len(f"{before} so ") + sum(len(each) + 1 for each in answers[:n]) for n in range(len(answers))]
        spans = tuple(map(Span, answers, starts))
        examples.append(Example(f"-{number}", question, f"{before} so {' '.join(answers)} end", spans, group="=d"))
    text = review_sheet([Reviewed(each, ["=x"], 0.5) for each in examples], None)
    cells = [cell for row in csv.reader(io.StringIO(text, newline="")) for cell in row]
    assert not any(cell.lstrip().startswith(("=", "+", "-", "@")) for cell in cells)
    (path := tmp_path_factory.mktemp("sheet") / "s.csv").write_bytes(text.encode())
    assert [(each, each.group) for each in read_examples(path)] == [(each, each.group) for each in examples]


@pytest.mark.parametrize(
    "answer", ["50%", "1,000", "March 5", "5 Sept", "1/2", "10-12", "6:45 pm", "$5", "3.50", "007", "1e5", "TRUE"]
)
def test_an_answer_that_a_spreadsheet_would_convert_is_kept_as_text(answer):
    example = labelled("12", answer, "1969", context=f"It is {answer} in 1969.")
    reviewed = [Reviewed(replace(example, answers=(span,)), [], 0.0) for span in example.answers]
    _, guarded, plain = csv.reader(io.StringIO(review_sheet(reviewed, None)))
    assert (guarded[0], guarded[3], plain[3]) == ("12", f"'{answer}", "1969")


def test_a_correction_needs_only_the_answers_cell(tmp_path):
    text = review_sheet([Reviewed(labelled(name, "the bus"), ["seven"], 1.0) for name in "abc"], None)
    rows = list(csv.reader(io.StringIO(text)))
    rows[1][3], rows[2][3] = "seven", ""
    with (tmp_path / "s.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    assert read_examples(tmp_path / "s.csv") == [labelled("a", "seven"), labelled("b"), labelled("c", "the bus")]


def test_a_new_sheet_replaces_only_one_that_is_neither_edited_nor_in_use(tmp_path):
    def place(text, inputs=()):
        (staged := tmp_path / "staging" / "eval_review.csv").parent.mkdir(exist_ok=True)
        staged.write_text(text)
        place_sheet(staged, tmp_path, inputs)
        return [path.read_text() for path in sorted(tmp_path.glob("*.csv"), key=lambda path: path.stem)]

    sheet = tmp_path / "eval_review.csv"
    assert (place("1"), place("2"), place("2", [str(sheet)])) == (["1"], ["2"], ["2"])
    assert place("3", [str(sheet)]) == ["2", "3"]
    sheet.write_text("edited")
    assert place("4") == ["edited", "4"]
    (tmp_path / "eval_private_eval_review.json").write_text("{")
    assert place("5") == ["edited", "4", "5"]


def results_of(count, is_right, **fields):
    examples = [labelled(str(n), "seven", context=f"{TEXT} {n}") for n in range(count)]
    predictions = [predicting(seven=1.0) if is_right(n) else predicting(nine=1.0) for n in range(count)]
    return SpanResults(examples=examples, predictions=predictions, allow_null=False, **fields)


@pytest.mark.parametrize(
    ("count", "before", "after", "sentence"),
    [
        (40, 20, 36, "Training made the model better: on 40 questions, F1 went from 50.0 to 90.0, a change of +40.0 ("),
        (40, 36, 20, "Training made the model worse: on 40 questions, F1 went from 90.0 to 50.0, a change of -40.0 ("),
        (40, 20, 21, "There are too few questions to tell whether training helped: on 40 questions, F1 went from 50.0"),
        (8, 0, 8, "There are too few questions to tell whether training helped: on 8 questions, F1 went from 0.0"),
        (1, 0, 1, "There are too few questions to tell whether training helped: on 1 question, F1 went from 0.0"),
    ],
)
def test_the_verdict_is_one_of_three_and_has_its_interval(count, before, after, sentence):
    found = against_start(*(results_of(count, right.__gt__).sheet for right in (before, after)))
    assert found["verdict"].startswith(sentence)
    assert f"(95% interval {found['f1']['low']:+.1f} to {found['f1']['high']:+.1f})" in found["verdict"]


def test_a_perfect_score_on_few_questions_has_the_exact_binomial_interval():
    for right in (0, 8):
        expected = stats.binomtest(right, 8).proportion_ci()
        assert results_of(8, right.__gt__).intervals["f1"] == pytest.approx([100 * each for each in expected])


def test_two_contexts_that_score_the_same_give_no_certainty():
    results = results_of(4, lambda n: n < 2)
    examples = [replace(each, context=f"{TEXT} {n % 2}") for n, each in enumerate(results.examples)]
    unlike = stats.binomtest(0, 2).proportion_ci().high
    assert replace(results, examples=examples).intervals["f1"] == pytest.approx([50 - 50 * unlike, 50 + 50 * unlike])


def test_the_verdict_rests_on_the_questions_that_were_not_trained_on():
    before, learnt = results_of(60, lambda n: n >= 45).sheet, frozenset(map(str, range(30)))
    after = results_of(60, lambda n: n < 30 or n >= 45, seen=learnt)
    verdict = against_start(before, after.sheet)["verdict"]
    assert verdict.startswith("There are too few") and "30 of the 60 questions (those that it was not" in verdict
    everything = replace(after, seen=frozenset(map(str, range(60))))
    assert against_start(before, everything.sheet)["verdict"].startswith("No question can tell")


def test_long_answers_that_are_never_exact_still_get_thresholds():
    examples = [labelled(str(n), "north pier at seven", context=f"{TEXT} {n}") for n in range(60)]
    near, far = predicting(pier_at_seven=0.9, bus=0.1), predicting(bus=0.5, nine=0.5)
    results = SpanResults(examples=examples, predictions=[near] * 54 + [far] * 6, allow_null=False)
    summary = results.new_calibration("model", "data").held_out
    assert set(summary["thresholds"].values()) == {None}
    assert (
        summary["mostly_right_thresholds"]["90"]["answered"],
        summary["mostly_right_thresholds"]["90"]["precision"],
    ) == (100, 90)


def test_the_calibration_and_its_threshold_are_fitted_on_the_copies_too():
    first = replace(results_of(40, bool), predictions=[predicting(seven=0.9, none=0.1)] * 40, allow_null=True)
    examples = [replace(each, id=f"{each.id}#", answers=(), is_copy=True) for each in first.examples]
    copies = replace(first, examples=examples, predictions=[predicting(seven=0.6, none=0.4)] * 40)
    led = led_by_first({"": first, "unanswerable": copies})
    calibration = led[""].new_calibration("model", "data")
    assert calibration.fitted_on["questions"] == 80
    assert first.predictions[0].null_odds <= calibration.null_threshold < copies.predictions[0].null_odds
    assert led[""].scores["best_f1_thresh"] == calibration.null_threshold
    assert led["unanswerable"].warnings == [] and "best_f1" not in led["unanswerable"].scores

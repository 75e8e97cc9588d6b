from html.parser import HTMLParser

import pytest
from selenium.webdriver.support.select import Select

from squad_job.data.examples import Example, Span
from squad_job.evaluation.predictions import Answer, Prediction
from squad_job.evaluation.report import ScoredAnswer, render_report
from squad_job.evaluation.score_sheet import Origin, ScoreSheet
from squad_job.evaluation.scoring import Score, SpanCounts
from squad_job.tasks.extractive.decoding import SpanResults
from squad_job.tasks.multi_span.results import ScoredAnswerSet
from tests.browser import chromium, resize, texts_of
from tests.harness import wait_until

HOSTILE = '</blockquote><script>alert(1)</script><img src=x onerror="y"> $total &amp;'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self._classes = [], [], None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self._classes = dict(attributes).get("class")

    def handle_endtag(self, tag):
        self._classes = None

    def handle_data(self, text):
        self.texts.append((self._classes, text))


def report(tmp_path, *cases):
    """Each case is an example and the (start, end) predicted for it."""
    null = Answer("", None, None, 0, 0, 0.1)
    predictions = [
        Prediction([Answer(e.context[a:b], a, b, 1, 1, 0.9), null], -n) for n, (e, (a, b)) in enumerate(cases)
    ]
    SpanResults(
        examples=[example for example, _ in cases], predictions=predictions, allow_null=True, threshold=0
    ).write(tmp_path, "eval", Origin(f"model {HOSTILE}", f"data {HOSTILE}", {}))
    return Page((tmp_path / "eval_report.html").read_text())


def test_the_users_text_stays_text_and_the_page_loads_nothing(tmp_path):
    page = report(tmp_path, (Example(HOSTILE, HOSTILE, f"x {HOSTILE}", (Span(HOSTILE, 2),)), (0, 20)))
    assert [tag for tag, _ in page.tags].count("script") == 1
    assert not any({"src", "href", "onerror"} & attributes.keys() for _, attributes in page.tags)
    assert [text for _, text in page.texts].count(HOSTILE) == 3  # the id, the question and the true answer


def test_wrong_answers_are_marked_in_a_stretch_of_their_context(tmp_path):
    context = "far " * 1000 + "red fox den" + " far" * 1000
    wrong = Example("1", "Where is it?", context, (Span("fox den", 4004),))
    right = Example("2", "To whom?", "a b", (Span("b", 2),))
    page = report(tmp_path, (wrong, (4000, 4007)), (right, (2, 3)))

    assert [attributes for tag, attributes in page.tags if tag == "article"] == [
        {"data-mistake": "partly right", "data-word": "where"},
        {"data-mistake": "right", "data-word": "who", "hidden": None},
    ]
    assert {("predicted", "red "), ("predicted true", "fox"), ("true", " den")} <= set(page.texts)
    assert sum(text.count("far") for _, text in page.texts) < 250
    cells = [text for _, text in page.texts]
    assert cells[cells.index("where") :][:8] == ["where", "1", "0.0", "50.0", "who", "1", "100.0", "100.0"]
    assert cells[cells.index("2000+") :][:4] == ["2000+", "1", "0.0", "50.0"]


def test_the_report_names_its_model_and_data_and_gives_intervals_and_thresholds(tmp_path):
    """Of 100 answers, the 60 that are short are right."""
    cases = [(Example(str(n), "Which?", f"a{n} {'b' * 40}", (Span(f"a{n}", 0),)), (0, 44)) for n in range(100)]
    cases[:60] = [(example, (0, len(example.answers[0].text))) for example, _ in cases[:60]]
    texts = [text for _, text in report(tmp_path, *cases).texts]
    assert {f"model {HOSTILE}", f"data {HOSTILE}"} <= set(texts)
    low, high = map(float, texts[texts.index("Exact match") + 1].removeprefix("95% interval ").split(" to "))
    assert [low, high] == pytest.approx([60 - 9.8, 60 + 9.8], abs=1)  # 1.96 standard errors
    _, answered, precision = texts[texts.index("95%") + 1 :][:3]
    assert 60 <= float(answered[:-1]) <= 63 and float(precision[:-1]) >= 95


def page_of(*scored):
    examples, scores = [each.example for each in scored], [each.score for each in scored]
    counts = [SpanCounts.of(example, [], "squad") for example in examples]
    sheet = ScoreSheet.of(Origin("model", "data", {}), examples, scores, counts, "squad", False)
    return render_report(scored, sheet, {"exact": 0, "f1": 0}, None, [], 0)


@pytest.mark.parametrize(
    ("kind", "given", "shown"),
    [
        (ScoredAnswer, {"red": 0.69}, "Predicted red confidence 69%\nTrue fox"),
        (ScoredAnswer, {"red": 0.0}, "Predicted red confidence 0%\nTrue fox"),
        (ScoredAnswer, {"red": None}, "Predicted red\nTrue fox"),
        (ScoredAnswer, {"": 0.4}, "gave no answer · F1\xa00\nPredicted no answer confidence 40%\nTrue fox"),
        (ScoredAnswerSet, {"fox": 0.9, "red": 0.2}, "Found fox confidence 90%\nSpurious red confidence 20%"),
    ],
)
def test_a_mistake_shows_its_confidence_if_it_has_one(kind, given, shown):
    answers = [Answer(text, None, None, 0, 0, 0.99, confidence) for text, confidence in given.items()]
    scored = kind(Example("1", "Which?", "red fox", (Span("fox", 4),)), answers, Score(0, 0), "squad")
    assert shown in "".join(text for _, text in Page(page_of(scored)).texts)


def test_every_mistake_is_listed_however_many_there_are():
    scored = [
        ScoredAnswer(Example(str(n), "Which?", "red", (Span("red", 0),)), [], Score(0, 0), "squad") for n in range(5001)
    ]
    assert page_of(*scored).count("<article") == 5001


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("browser")) as driver:
        yield driver


@pytest.fixture
def opened(browser, tmp_path):
    context = "The red fox lives\nby the Café Müller."
    fox, cafe = (Span("red fox", 4),), (Span("Café Müller", 25),)
    report(
        tmp_path,
        (Example("a", "Who lives there?", context, fox), (4, 11)),
        (Example("b", "Where does it live?", context, cafe), (0, 3)),
        (Example("c", "Which animal is it?", context, fox), (8, 11)),
    )
    browser.get((tmp_path / "eval_report.html").as_uri())
    return browser


def ids_shown(browser):
    return "".join(sorted(texts_of(browser, "article .facts bdi")))


def test_a_search_takes_words_in_any_order_and_finds_right_answers_too(opened):
    assert ids_shown(opened) == "bc"
    searches = {"animal WHICH": "c", "there who": "a", "muller cafe": "abc", '"lives by" where': "b", '"fox red"': ""}
    for words, expected in (searches | {"predicted": "", " ": "bc"}).items():
        (box := opened.find_element("id", "text")).clear()
        box.send_keys(words)
        assert ids_shown(opened) == expected, words
    Select(opened.find_element("id", "mistake")).select_by_visible_text("right")
    assert (ids_shown(opened), texts_of(opened, "#count")) == ("a", ["1 shown: 0 wrong, 1 right"])


def test_after_back_the_filters_that_are_shown_are_applied(opened):
    opened.find_element("id", "mistake").send_keys("partly")
    assert ids_shown(opened) == "c"
    opened.get("about:blank")
    opened.back()
    wait_until(lambda: opened.find_element("id", "mistake").get_property("value") == "partly right", 10)
    wait_until(lambda: ids_shown(opened) == "c", 10)


def test_the_report_fits_a_phone(browser, tmp_path):
    long = "w" * 300
    cases = [
        (Example(f"{n}{long}", f"How many {long}?", f"a{n} {long}", (Span(f"a{n}", 0),)), (0, 9)) for n in range(400)
    ]
    cases[:300] = [(example, (0, len(example.answers[0].text))) for example, _ in cases[:300]]
    assert {"table", "svg", "select"} <= {tag for tag, _ in report(tmp_path, *cases).tags}
    resize(browser, 320, 640)
    browser.get((tmp_path / "eval_report.html").as_uri())
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 320

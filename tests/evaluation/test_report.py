from html.parser import HTMLParser

import pytest

from squad_job.data.examples import Example, Span
from squad_job.evaluation.decoding import Answer, Prediction
from squad_job.evaluation.marks import Origin
from squad_job.evaluation.results import SpanResults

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
    assert [text for _, text in page.texts].count(HOSTILE) == 2


def test_wrong_answers_are_marked_in_a_stretch_of_their_context(tmp_path):
    context = "far " * 1000 + "red fox den" + " far" * 1000
    wrong = Example("1", "Where is it?", context, (Span("fox den", 4004),))
    right = Example("2", "To whom?", "a b", (Span("b", 2),))
    page = report(tmp_path, (wrong, (4000, 4007)), (right, (2, 3)))

    assert [attributes for tag, attributes in page.tags if tag == "article"] == [
        {"data-mistake": "partly right", "data-word": "where"}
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

import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from squad_job.data.examples import Span
from squad_job.data.reading.placing import Finder


@pytest.mark.parametrize(
    ("context", "claimed", "found"),
    [
        ("a b a b a", Span("a", 4), Span("a", 4)),
        ("a bb a bb a", Span("a", 6), Span("a", 5)),
        ("party art", Span("art", None), Span("art", 6)),
        ("party art", Span("art", -1), Span("art", 6)),
        ("x a b", Span(" a ", 1), Span("a", 2)),
        ("x a\u00a0\n b", Span("a b", None), Span("a\u00a0\n b", 2)),
        ("le cafe\u0301 noir", Span("café", 0), Span("cafe\u0301", 3)),
        ("le café noir", Span("cafe\u0301 noir", 0), Span("café noir", 3)),
        ("le café noir", Span("cafe", 3), Span("cafe", None)),
        ("🙂🙂🙂🙂 a b a", Span("a", 10), Span("a", 9)),
        ("🙂🙂🙂🙂 a bb a", Span("a", 9), Span("a", 5)),
        ("The cat, the cat", Span("the cat", 0), Span("The cat", 0)),
        ("The cat, the cat", Span("the cat", None), Span("the cat", 9)),
        ("party Art", Span("art", None), Span("Art", 6)),
        ("because", Span("US", None), Span("US", None)),
        ("die Straße", Span("STRASSE", None), Span("Straße", 4)),
        ("ve İzmir, ISPARTA", Span("izmir, ısparta", None), Span("İzmir, ISPARTA", 3)),
        ("买iPhone手机", Span("iphone", None), Span("iPhone", 1)),
        ("a b", Span("c", 0), Span("c", None)),
    ],
)
def test_an_answer_is_found_at_its_nearest_occurrence(context, claimed, found):
    assert Finder(context).locate(claimed.text, claimed.start) == found


@given(text=st.text("abé 한ệ🙂\n", min_size=1, max_size=40), form=st.sampled_from(["NFC", "NFD"]), data=st.data())
def test_a_stretch_of_the_context_is_always_found_as_an_exact_slice(text, form, data):
    start = data.draw(st.integers(0, len(text) - 1))
    answer = text[start : start + data.draw(st.integers(1, 8))]
    if answer.strip():
        claimed = Span(unicodedata.normalize(form, answer), data.draw(st.none() | st.integers(-1, 60)))
        found = Finder(text).locate(claimed.text, claimed.start)
        assert text[found.start : found.start + len(found.text)] == found.text
        assert "".join(found.text.split()) == "".join(answer.split())

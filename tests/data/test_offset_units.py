import pytest
from hypothesis import given
from hypothesis import strategies as st

from squad_job.data.examples import Span
from squad_job.data.reading.reader import read_examples

LETTERS = {
    "characters": len,
    "UTF-16 units": lambda text: len(text.encode("utf-16-le")) // 2,
    "UTF-8 bytes": lambda text: len(text.encode()),
}
LINE_ENDS = {
    "as written": lambda text: text,
    "CRLF as one": lambda text: text.replace("\r\n", "\n"),
    "each as two": lambda text: text.replace("\r\n", "\n").replace("\n", "\r\n"),
}
FILLERS = st.lists(st.sampled_from(["no", "a", "é", "маяк", "港", "🙂", "🚲🚲", "\r\n", "\n"]), max_size=12)


@pytest.mark.parametrize("line_ends", LINE_ENDS)
@pytest.mark.parametrize("letters", LETTERS)
@given(pieces=st.lists(FILLERS, min_size=1, max_size=6), with_text=st.booleans())
def test_a_repeated_answer_is_found_where_the_labeller_put_it(letters, line_ends, pieces, with_text):
    context, truths = "", []
    # The last answer occurs once, and lies beyond all that the units count otherwise, so only one reading fits it.
    for fillers, text in zip([*pieces, []], ["no"] * len(pieces) + ["lighthouse"], strict=True):
        context += " ".join(fillers) + " "
        truths.append(Span(text, len(context)))
        context += text + " "

    def answer(truth):
        start = LETTERS[letters](LINE_ENDS[line_ends](context[: truth.start]))
        return {"start": start, "end": start + len(truth.text)} | ({"text": truth.text} if with_text else {})

    rows = [{"question": "q", "context": context, "answer": answer(truth)} for truth in truths]
    found = [example.target for example in read_examples(rows)]
    # Two readings that put every answer on its text cannot be told apart, and then either is right.
    assert found == truths or ([span.text for span in found] == [span.text for span in truths] and _is_tie(rows, found))


def _is_tie(rows, found):
    context = rows[0]["context"]
    return any(
        all(count(ends(context[: span.start])) == row["answer"]["start"] for row, span in zip(rows, found, strict=True))
        for count in LETTERS.values()
        for ends in LINE_ENDS.values()
    )


def test_one_wrong_offset_does_not_change_the_files_unit():
    context = "é a a b c"
    rows = [
        {"question": "q", "context": context, "answer": text, "start": at}
        for text, at in zip("abca", (2, 6, 8, 5), strict=True)
    ]
    assert [example.target.start for example in read_examples(rows)] == [2, 6, 8, 4]


def test_spans_that_include_their_end_get_a_warning(caplog):
    read_examples([{"question": "q", "context": "red tug", "answer": {"start": 0, "end": 2}}])
    assert "inside a word" in caplog.text

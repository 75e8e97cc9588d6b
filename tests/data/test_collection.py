"""Passages, and finding those that match a question."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from squad_job import Collection, InputError, read_examples
from squad_job.data.documents.collection import passages_of
from squad_job.data.documents.document import Document
from tests.documents import PARAGRAPHS

PIECES = st.sampled_from(
    ["word ", "A sentence ends. ", "\n", "\n\n", "漢字", "。", "x" * 500, " " * 300, "😀", "\ud800"]
)


@given(st.lists(st.tuples(PIECES, st.integers(1, 60)), min_size=1, max_size=30))
def test_passages_are_short_and_cover_all_but_blank_space(pieces):
    text = "".join(piece * times for piece, times in pieces)
    passages = list(passages_of(Document("a", text)))
    covered = {at for each in passages for at in range(each.start, each.end)}
    assert all(at in covered or letter.isspace() for at, letter in enumerate(text))
    assert all(len(each.text.encode(errors="replace")) <= 1200 for each in passages)
    assert sum(len(each.text) for each in passages) <= 2 * len(text)


def test_a_short_answer_at_a_cut_is_whole_in_one_passage():
    words = [f"w{number}" for number in range(2000)]
    passages = [each.text.split() for each in passages_of(Document("a", " ".join(words)))]
    assert all(any({words[n], words[n + 10]} <= {*each} for each in passages) for n in range(len(words) - 10))


def test_a_small_collection_is_read_whole_and_a_large_one_by_five_passages():
    texts = {f"text {number}": each for number, each in enumerate(PARAGRAPHS)}
    small, large = Collection(texts), Collection(texts | {"filler": "Nothing of note.\n\n" * 3000})
    assert [each.text for each in small.retrieve("Who turns the telescope?")] == PARAGRAPHS
    assert [each.text for each in small.retrieve("Who installs telescopes?", 1)] == [PARAGRAPHS[3]]
    assert len(large.retrieve("Who turns the telescope?")) == 5 < len(large.retrieve("Who?", 10**30))
    assert len(large.retrieve("Who turns the telescope?", 0)) == len(texts) + 1


def test_a_question_may_name_its_document():
    collection = Collection({"leases/acme_lease.pdf": "The rent is 5.", "leases/globex_lease.pdf": "The rent is 7."})
    assert collection.retrieve("What is Globex's rent?", 1)[0].text == "The rent is 7."


def test_a_question_may_name_what_only_another_passage_of_its_document_does():
    def lease(tenant, rent):
        return f"This lease is with {tenant}. {' '.join(PARAGRAPHS[:3])}\n\nThe yearly rent is {rent}."

    collection = Collection({"a": lease("Acme", 5), "b": lease("Globex", 7), "c": lease("Initech", 9)})
    read = [each.text for each in collection.retrieve("What is the yearly rent of Globex?", 2)]
    assert any("rent is 7" in text for text in read) and not any("rent is 5" in text for text in read)


@pytest.mark.parametrize("language", ["en", "zh", "th"])
def test_real_questions_find_their_paragraphs_in_one_long_document(real_data, language):
    examples = read_examples(real_data / "xquad" / f"xquad.{language}.json")[::6]
    collection = Collection({"all": "\n\n".join(dict.fromkeys(each.context for each in examples))})
    found = [any(each.target.text in one.text for one in collection.retrieve(each.question, 5)) for each in examples]
    assert sum(found) > 0.9 * len(examples)


@pytest.mark.parametrize("documents", [{}, [], None, "", [3], {"a": " "}, {"a": None}])
def test_what_is_no_collection_is_refused(documents):
    with pytest.raises(InputError, match="documents"):
        Collection(documents)

"""Model-written records in the layouts of public data sets and labelling tools."""

import json

import pandas as pd
import pytest

from squad_job import read_examples
from squad_job.data.examples import Span
from squad_job.data.reading.reader import Labels, ReadOptions, read_file, read_source
from squad_job.data.rows.records import Columns
from squad_job.errors import InputError

TEXT = "Café tugs are red . The red tug pulls it"
WORDS = TEXT.split()
RED, TUG = Span("red", 24), Span("tug", 28)  # The first is the second "red": word 6, and bytes 25 to 28.
ASKED = {"question": "What colour?", "context": TEXT}
EDGES = {"start": 24, "end": 27}
IN_WORDS = {"start_token": 6, "end_token": 7}


def turn(number, text, start, end):
    return {"turn_id": number, "input_text": text, "span_text": TEXT[start:end], "span_start": start, "span_end": end}


def responses(*pairs):
    return {"answer.responses": [value for value, _ in pairs], "answer.responses.status": [word for _, word in pairs]}


# Each has its rows, the answers of the questions that have a label, and any columns that must be named.
LAYOUTS = {
    "CoQA": (
        [
            {
                "id": "s",
                "story": TEXT,
                "questions": [{"input_text": "What colour?", "turn_id": 1}, {"input_text": "Why?", "turn_id": 2}],
                "answers": [turn(2, "unknown", -1, -1), turn(1, "Red", 18, 40)],
                "additional_answers": {"0": [turn(1, "tug", 20, 31), turn(2, "unknown", -1, -1)]},
            }
        ],
        [(RED, TUG), ()],
    ),
    "CoQA in datasets": (
        [
            {
                "story": TEXT,
                "questions": ["What colour?", "What?"],
                "answers": {"input_text": ["red", "tug"], "answer_start": [18, 20], "answer_end": [40, 40]},
            }
        ],
        [(RED,), (TUG,)],
    ),
    "QuAC in datasets": (
        [
            {
                "context": TEXT,
                "questions": ["What colour?", "Why?"],
                "answers": {"texts": [["red", "tug"], ["CANNOTANSWER"]], "answer_starts": [[24, 28], [41]]},
            }
        ],
        [(RED, TUG), ()],
    ),
    "Natural Questions": (
        [
            {
                "question_text": "what colour",
                "document_tokens": [{"token": word, "start_byte": 9 * n} for n, word in enumerate(WORDS)],
                "annotations": [{"short_answers": spans, "long_answer": IN_WORDS, "yes_no_answer": word}],
            }
            for spans, word in [([IN_WORDS | {"start_byte": 54, "end_byte": 57}], "NONE"), ([], "NONE"), ([], "YES")]
        ],
        [(RED,), (), (Span("yes", None),)],
    ),
    "Natural Questions in datasets": (
        [
            {
                "question": {"text": "what colour", "tokens": ["what", "colour"]},
                "document": {"title": "Tugs", "html": "<p>", "tokens": {"token": WORDS, "is_html": [False] * 10}},
                "annotations": {
                    "id": ["7"],
                    "short_answers": [{"start_token": [6], "end_token": [7], "start_byte": [9], "text": ["red"]}],
                    "yes_no_answer": [-1],
                },
            }
        ],
        [(RED,)],
    ),
    "TyDi QA": (
        [
            {
                "question_text": "What colour?",
                "document_plaintext": TEXT,
                "annotations": [{"minimal_answer": {"plaintext_start_byte": start, "plaintext_end_byte": end}}],
            }
            for start, end in [(25, 28), (-1, -1)]
        ],
        [(RED,), ()],
    ),
    "TyDi QA in datasets": (
        [ASKED | {"annotations": {"minimal_answers_start_byte": [-1, 25], "minimal_answers_end_byte": [-1, 28]}}],
        [(RED,)],
    ),
    "TriviaQA in datasets": (
        [
            {
                "question": "What?",
                "entity_pages": {"title": ["Tugs"], "wiki_context": [TEXT]},
                "answer": {"value": "tug", "aliases": ["pulls"], "type": "Entity"},
            }
        ],
        [(TUG, Span("pulls", 32))],
        Columns(context="entity_pages.wiki_context"),
    ),
    "NewsQA": (
        [
            {
                "text": TEXT,
                "questions": [
                    {"q": "What colour?", "answers": [{"sourcerAnswers": [{"s": 24, "e": 28}]}]},
                    {"q": "Why?", "answers": [{"sourcerAnswers": [{"noAnswer": True}]}]},
                    {"q": "Eh?", "isQuestionBad": 1.0, "answers": [{"sourcerAnswers": [{"s": 0, "e": 4}]}]},
                ],
            }
        ],
        [(RED,), ()],
    ),
    "NewsQA's ranges": (
        [ASKED | {"answer_char_ranges": ranges} for ranges in ("24:28|None|28:32", "None|None|0:4")],
        [(RED, TUG), ()],
    ),
    "DROP": (
        [
            {
                "passage": TEXT,
                "qa_pairs": [
                    {"question": "What?", "answer": {"number": number, "date": {"year": year}, "spans": spans}}
                    for number, year, spans in [("", "", ["tug"]), ("2", "", []), ("", "1911", [])]
                ],
            }
        ],
        [(TUG,), (Span("2", None),), (Span("1911", None),)],
    ),
    "MRQA in datasets": (
        [
            ASKED
            | {"answers": ["red"], "detected_answers": {"text": ["red"], "char_spans": [{"start": [24], "end": [26]}]}}
        ],
        [(RED,)],
    ),
    "doccano's entities": (
        [{"text": TEXT, "meta": {"question": "What?"}, "entities": [{"id": 1, "start_offset": 24, "end_offset": 27}]}],
        [(RED,)],
    ),
    "Argilla's records": (
        [
            {"fields": ASKED, "status": status, "responses": given, "suggestions": {"answer": {"value": "tug"}}}
            for status, given in [("completed", {"answer": [{"value": [EDGES], "user_id": "u"}]}), ("pending", None)]
        ],
        [(RED,)],
    ),
    "Argilla's flat export": (
        [
            ASKED | {"status": "pending"} | responses(("pulls", "draft"), ("tug", "submitted")),
            ASKED | {"status": "completed"} | responses(("pulls", "discarded"), ("", "submitted")),
            ASKED | {"status": "completed"} | responses(("pulls", "discarded")),
            ASKED | {"status": "pending"} | responses(),
        ],
        [(TUG,), ()],
    ),
    "a status in each answer": (
        [
            ASKED | {"answer": [{"value": "tug", "status": word} for word in words]}
            for words in (["submitted"], ["draft"], [])
        ],
        [(TUG,)],
    ),
    "a column of statuses": (
        [
            ASKED | {"answer": text, "Status": word}
            for text, word in [("tug", "Done"), ("", "To do"), ("it", "rejected")]
        ],
        [(TUG,)],
    ),
    "statuses in the team's own words": (
        [ASKED | {"answer": text, "status": word} for text, word in [("tug", "gold"), ("", "gold"), ("", "pending")]],
        [(TUG,), ()],
    ),
    "a column of offsets with a stray cell": (
        [ASKED | {"answer": text, "begin": start} for text, start in [("red", "24"), ("red", "24"), ("it", "ca. 38")]],
        [(RED,), (RED,), (Span("it", 38),)],
    ),
    "nested keys with other names": (
        [{"doc": {"body": TEXT}, "asks": [{"frage": "Was?", "gold": [{"wording": "red", "begin": 24}]}]}],
        [(RED,)],
        Columns(question="frage", context="doc.body", answer="asks.gold.wording"),
    ),
    "an offset under another key": ([ASKED | {"answer": {"text": "red", "startOffset": 24}}], [(RED,)]),
    "a pair of offsets beside the text": ([ASKED | {"answer": {"text": "red", "span": [24, 27]}}], [(RED,)]),
    "a column of spans beside the text": ([ASKED | {"answer": "red", "token_span": [[6, 7]]}], [(RED,)]),
    "columns of offsets and no text": ([ASKED | {"answer_start": 24, "answer_end": 27}], [(RED,)]),
    "a column of offsets from 1": ([ASKED | {"answer": "red", "position": 25, "page_start": 2}], [(RED,)]),
    "a column of offsets in words": ([ASKED | {"answer": "red", "start_position": 6}], [(RED,)]),
    "a column of offsets in another language": (
        [
            ASKED | {"answer": text, "Seite": 14, "Anfang": start}
            for text, start in [("red", 24), ("tug", 28), ("it", 38)]
        ],
        [(RED,), (TUG,), (Span("it", 38),)],
    ),
    "tokens whose ends are inclusive": (
        [{"question": "What?", "tokens": WORDS, "start_position": 6, "end_position": end} for end in (6, 7)],
        [(RED,), (Span("red tug", 24),)],
    ),
    "two names for the answer": ([ASKED | {"answers": ["tug"]}, ASKED | {"answer": "tug"}], [(TUG,), (TUG,)]),
}


@pytest.fixture
def read(tmp_path):
    def read(document, columns=None, **options):
        (tmp_path / "q.json").write_text(json.dumps(document))
        return read_file(tmp_path / "q.json", ReadOptions(columns or Columns(), **{"labels": Labels.SCORING} | options))

    return read


@pytest.mark.parametrize("form", ["json", "parquet", "csv", "frame"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_its_answers_however_it_is_saved(tmp_path, name, form):
    rows, answers, columns = (*LAYOUTS[name], Columns())[:3]
    source = tmp_path / "questions"
    if form == "json":
        source.write_text(json.dumps({"data": rows}))
    else:
        pd.DataFrame(rows).to_parquet(source)
    if form == "csv":
        pd.read_parquet(source).to_csv(source)
    options = ReadOptions(columns, labels=Labels.SCORING)
    examples = read_source(pd.read_parquet(source) if form == "frame" else source, options).labelled_examples()
    assert [example.answers for example in examples] == answers
    assert {example.context for example in examples} == {TEXT}
    assert all(example.question[0].isalpha() for example in examples)


@pytest.mark.parametrize(
    "context",
    [
        [["Tugs", ["It is red.", " It pulls."]], ["Piers", ["One is long."]]],
        {"title": ["Tugs", "Piers"], "sentences": [["It is red.", "It pulls."], ["One is long."]]},
        [
            {"title": "Tugs", "paragraph_text": "It is red. It pulls."},
            {"title": "Piers", "paragraph_text": "One is long."},
        ],
    ],
)
def test_passages_are_joined_under_their_titles(read, context):
    (example,) = read([{"question": "q", "context": context, "answer": "long"}]).examples
    assert (example.context, example.target) == ("Tugs\nIt is red. It pulls.\nPiers\nOne is long.", Span("long", 39))


def test_records_may_be_keyed_by_id(read):
    examples = read({name: ASKED | {"label": [[24, 27, "ANSWER"]]} for name in ("a", "b")}).examples
    assert [(example.id, example.answers) for example in examples] == [("a", (RED,)), ("b", (RED,))]


def squad(**question):
    return {"data": [{"paragraphs": [{"id": "p", "context": TEXT, "qas": [{"question": "q"} | question] * 2}]}]}


def test_a_flag_for_another_file_leaves_squads_layout_readable(read, caplog):
    reading = read(squad(answers=[{"text": "red", "answer_start": 24}]), Columns("Frage", "text", "gold"))
    assert [(example.id, example.answers) for example in reading.examples] == [("1", (RED,)), ("2", (RED,))]
    assert "no 'Frage' for --question_column" in caplog.text


@pytest.mark.parametrize(
    ("answer", "expected", "warning"),
    [
        ("tug", (TUG,), "The answer counts"),
        ("not stated", (), "the mark counts"),
        ("no", (), "the mark"),
        ("N/A", (), ""),
    ],
)
def test_an_answer_beside_is_impossible_is_settled_and_named(read, caplog, answer, expected, warning):
    document = squad(id="q7", answers=[answer], is_impossible=True)
    reading = read(document)
    assert (reading.examples[0].answers, reading.examples[0].labelled) == (expected, True)
    assert warning in caplog.text
    assert ("id q7" in caplog.text) == bool(warning)
    if warning:
        with pytest.raises(InputError, match=r"marks 1 question with an answer: id q7.*--strict"):
            read(document, strict=True)


def test_no_is_not_found_inside_a_word(read):
    (example,) = read([{"question": "Is it?", "context": "It is not known.", "answer": "no"}]).examples
    assert example.answers == (Span("no", None),)


@pytest.mark.parametrize(
    "unfinished",
    [{"label_status": "needs review"}, {"state": "pending"}, {"is_labeled": 0}, {"status": "wip"}],
    ids=str,
)
def test_a_blank_answer_that_nobody_has_finished_is_not_unanswerable(read, unfinished):
    finished = {name: 1 if value == 0 else "done" for name, value in unfinished.items()}
    rows = [
        ASKED | {"answer": "tug"} | finished,
        ASKED | {"answer": ""} | finished,
        ASKED | {"answer": ""} | unfinished,
    ]
    assert [example.id for example in read(rows).examples] == ["1", "2"]


@pytest.mark.parametrize(
    "other",
    [{"answer_text": ["tug", "Not stated"]}, {"answer_text": ["", "Not stated"]}, {"rejected": ["it", "yes"]}],
    ids=str,
)
def test_another_column_neither_fills_nor_drops_a_blank_answer(read, other):
    ((name, cells),) = other.items()
    reading = read([ASKED | {"answer": answer, name: cell} for answer, cell in zip(["tug", ""], cells, strict=True)])
    assert [(each.answers, each.labelled) for each in reading.examples] == [((TUG,), True), ((), True)]


@pytest.mark.parametrize(
    "other", [{"responses": [{"model": "m", "text": "tug"}]}, {"labels": [{"name": "tug", "color": "red"}]}], ids=str
)
def test_a_models_replies_and_a_rows_tags_are_not_its_answers(read, other):
    assert not read([ASKED | other]).examples[0].labelled


def test_a_guess_at_the_answers_column_is_named(read, caplog):
    read([ASKED | {"entities": [EDGES]}])
    assert "'entities' is read as them" in caplog.text


def test_a_printed_list_that_the_answer_quotes_stays_as_it_is(tmp_path):
    (path := tmp_path / "q.csv").write_text('question,context,answer\nWho?,"[""admin"", ""editor""]","""admin"""\n')
    (example,) = read_examples(path)
    assert (example.context, example.answers) == ('["admin", "editor"]', (Span('"admin"', 1),))


@pytest.mark.parametrize("words", [("draft", "signed", "expired"), ("new", "pending", "done"), ("new",) * 3])
def test_a_status_of_the_document_leaves_no_row_out(read, caplog, words):
    reading = read([ASKED | {"answer": "tug", "status": word} for word in words])
    assert len(reading.examples) == 3
    assert "rename the column label_status" in caplog.text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (ASKED | {"annotations": [{"chosen": "tug", "by": 1}]}, "keys chosen, by.*--answer_column annotations.KEY"),
        (
            ASKED | {"answer": {"value": "tug"}, "context": {"left": "a", "right": "b"}},
            "'left', 'right'.*--context_column",
        ),
        (ASKED | {"answer": [{"chosen": "tug", "status": "submitted"}]}, "keys chosen, status.*--answer_column"),
        (ASKED | {"marks": [{"chosen": "tug"}]}, "no answers for 1 question,.*'marks.chosen'.*--answer_column"),
        (ASKED | {"answer": {"start_token": 6, "end_token": 70}}, "tokens from 6 to 70 are no text"),
        (ASKED | {"answer": EDGES, "context": [TEXT, TEXT]}, "list of passages.*Give the answer's text"),
        ({"context": TEXT, "questions": ["Who?", "Why?"], "answers": ["tug"]}, "2 questions, but not as many answers"),
        ({"context": TEXT, "asks": [{"frage": "Was?"}]}, "no question column.*'asks.frage'.*--question_column"),
        ({"train": [ASKED], "test": [ASKED]}, "'train.question' and 'test.question' could both be"),
        (ASKED | {"start_char": 900, "end_char": 940}, "no answers for 1 question,.*'end_char'"),
    ],
)
def test_a_layout_that_is_not_understood_is_refused_with_its_fix(read, row, message):
    with pytest.raises(InputError, match=message):
        read([row]).labelled_examples()

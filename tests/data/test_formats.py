import codecs
import csv
import gzip
import io
import json
import logging
import sys
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from squad_job import cli
from squad_job.data.examples import Example, Span, dump_lines
from squad_job.data.formats import base
from squad_job.data.reading.reader import Labels, ReadOptions, read_file
from squad_job.data.rows.records import Columns
from squad_job.errors import InputError

CONTEXT = 'Café “007”; fare 1.50, grade NA, None.\nSee "note" [1].'
ANSWERS = ["007", "1.50", "NA", "None", "[1]", '"note"', ""]
EXPECTED = [
    Example(f"0{n}", f"Why, {n}?", CONTEXT, (Span(text, CONTEXT.index(text)),) if text else ())
    for n, text in enumerate(ANSWERS)
]
HEADER = ["id", "question", "context", "answer"]
TABLE = [[e.id, e.question, e.context, answer] for e, answer in zip(EXPECTED, ANSWERS, strict=True)]
ROWS = [dict(zip(HEADER, row, strict=True)) for row in TABLE]
HF_ROWS = [json.loads(line) for line in dump_lines(EXPECTED)]
QAS = [
    {"id": e.id, "question": e.question, "answers": [{"text": a.text, "answer_start": a.start} for a in e.answers]}
    for e in EXPECTED
]


def delimited(rows, **options):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **options).writerows(rows)
    return text.getvalue()


def xlsx(*sheets, formats=None):
    workbook, file = openpyxl.Workbook(), io.BytesIO()
    for rows in sheets:
        sheet = workbook.create_sheet()
        for row in rows:
            sheet.append(row)
    for cell, (value, number_format) in (formats or {}).items():
        sheet[cell], sheet[cell].number_format = value, number_format
    workbook.save(file)
    return file.getvalue()


def parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue()


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


CSV = delimited([HEADER, *TABLE])
FILES = {
    "squad": json.dumps({"data": [{"paragraphs": [{"context": CONTEXT, "qas": QAS}]}]}),
    "json list": json.dumps(HF_ROWS, indent=1),
    "json under data": json.dumps({"version": 2.0, "data": ROWS}),
    "json by column": json.dumps({name: [row[name] for row in ROWS] for name in HEADER}),
    "json from pandas": json.dumps({name: {n: row[name] for n, row in enumerate(ROWS)} for name in HEADER}),
    "json with a number": json.dumps(ROWS).replace('"answer": "1.50"', '"answer": 1.50'),
    "jsonl": lines(HF_ROWS),
    "jsonl with lists, blank lines and CRLF": lines(r | {"answer": [r["answer"]]} for r in ROWS).replace(
        "\n", "\r\n\r\n"
    ),
    "jsonl in UTF-16": lines(ROWS).encode("utf-16"),
    "csv": CSV,
    "csv with a mark": codecs.BOM_UTF8 + CSV.encode(),
    "csv in UTF-16 with no mark": CSV.encode("utf-16-be"),
    "csv in Windows-1252": CSV.encode("cp1252"),
    "csv with CRLF": CSV.replace("\n0", "\r\n0"),
    "csv with 20,000 more columns": delimited([[*row, *[""] * 20_000] for row in [HEADER, *TABLE]]),
    "csv with CR": delimited([HEADER, *TABLE]).replace("\n0", "\r0"),
    "csv with semicolons": "sep=;\n" + delimited([HEADER, *TABLE], delimiter=";"),
    "csv with a title and blank rows": delimited([["Questions, 2026"], [], HEADER, ["", " "], *TABLE, [], [""] * 4]),
    "csv with other names": delimited([[" ID", "Query", "PASSAGE ", "Answer Text"], *TABLE]),
    "csv with a printed dict": delimited([[*HEADER[:3], "answers"], *(row.values() for row in HF_ROWS)]),
    "tsv": delimited([HEADER, *TABLE], delimiter="\t"),
    "xlsx after a cover sheet": xlsx([["Notes"]], [["Title"], [], HEADER, *TABLE]),
    "xlsx with numbers": xlsx([HEADER, *TABLE], formats={"D2": (7, "000"), "D3": (1.5, "0.00")}),
    "xlsx with a stray cell": xlsx([HEADER, *TABLE], formats={"XFD1": ("note", "@")}),
    "parquet": parquet(HF_ROWS),
}


@pytest.fixture
def read(tmp_path):
    def read(data, **options):
        (tmp_path / "questions.txt").write_bytes(data.encode() if isinstance(data, str) else data)
        return read_file(tmp_path / "questions.txt", ReadOptions(**options))

    return read


@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_questions_plain_or_gzipped(read, name):
    data = FILES[name].encode() if isinstance(FILES[name], str) else FILES[name]
    for reading in (read(data), read(gzip.compress(data))):
        assert reading.examples == EXPECTED
        assert reading.format == name.split()[0]


def test_mrqa_spans_include_their_end_and_every_listed_answer_scores(read):
    qa = {"qid": "a", "question": "Who?", "answers": ["The Broncos", "Denver"]}
    qa["detected_answers"] = [{"text": "The Broncos", "char_spans": [[8, 14]]}]
    reading = read(lines([{"header": {}}, {"context": "Won by: Broncos.", "qas": [qa]}]), strict=True)
    assert reading.format == "mrqa"
    assert reading.examples[0].answers == (Span("Broncos", 8), Span("The Broncos", None), Span("Denver", None))


def test_mrqas_versions_of_one_answer_are_never_all_wanted(read, tmp_path, tiny_model):
    def mrqa(*answers):
        detected = [{"text": "Broncos", "char_spans": [[8, 14]]}]
        qa = {"qid": "a", "question": "Who?", "answers": answers, "detected_answers": detected}
        return lines([{"header": {}}, {"context": "Won by: Broncos, of Denver.", "qas": [qa]}])

    assert read(mrqa("Broncos", "Broncos"), labels=Labels.EVERY_SPAN).examples[0].answers == (Span("Broncos", 8),)
    with pytest.raises(InputError, match="versions of one answer, as for id a"):
        read(mrqa("Broncos", "Denver"), labels=Labels.EVERY_SPAN)

    file = str(tmp_path / "questions.txt")
    (predictions := tmp_path / "predictions.json").write_text('{"a": ["Broncos"]}')
    search = ["search", "--train_file", file, "--model", str(tiny_model), "--fsx_prefix", str(tmp_path)]
    for words in (["score", file, str(predictions)], search):
        with pytest.raises(InputError, match="versions of one answer"):
            cli.dispatch([*words, "--multi_span"])
    assert not (tmp_path / "searches").exists()


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("['b' \"c\"]", [("b", 2), ("c", 4)]),
        (
            "{'text': array(['b',\n  'b'], dtype=object), 'answer_start': array([2, 6], dtype=int32)}",
            [("b", 2), ("b", 6)],
        ),
        ("{'text': [np.str_('b')], 'answer_start': [np.int64(6)]}", [("b", 6)]),
        ('[{"text": "b", "answer_start": 6.0}]', [("b", 6)]),
        ('[{"text": "b", "answer_start": "6.0E+00"}]', [("b", 6)]),
        ('[{"text": "", "start": 6, "end": 7}]', [("b", 6)]),
        ('[{"text": "", "start": 0, "end": 0}]', []),
        ('[[4, 7, "ANSWER"]]', [("c b", 4)]),
        ("{'text': array([], dtype=object), 'answer_start': array([], shape=(0,), dtype=int32)}", []),
    ],
)
def test_printed_answers_are_parsed(read, cell, expected):
    example = read(delimited([HEADER, ["1", "q", "a b c b", cell]])).examples[0]
    assert example.answers == tuple(Span(*pair) for pair in expected)


def test_a_printed_answer_is_never_evaluated(read, tmp_path):
    cell = f"{{'text': open({str(tmp_path / 'ran')!r}, 'w')}}"
    with pytest.raises(InputError, match=r"line 2: .* not a plain list or dict"):
        read(delimited([HEADER, ["1", "q", "a", cell]]))
    assert not (tmp_path / "ran").exists()


def test_columns_can_be_named_and_ids_may_be_numbers_or_absent(read):
    rows = [{"n": 2, "Frage": "q", "text": "title", "Inhalt": "a b", "gold": "b"}, {"Frage": "r", "Inhalt": "c"}]
    examples = read(json.dumps(rows), columns=Columns("frage", "Inhalt", "gold", "n")).examples
    assert examples == [Example("2", "q", "a b", (Span("b", 2),)), Example("2+", "r", "c")]


def test_a_column_of_offsets_is_used(read):
    assert read("question,context,answer,answer_start\nq,b a b,b,4.0\n", strict=True).examples[0].target == Span("b", 4)


def test_a_very_long_cell_and_a_tsv_that_quotes_nothing_are_read(read):
    context = '"Long" ' + "word " * 100_000 + "end"
    assert read(f"question\tcontext\tanswer\nq\t{context}\tend\n").examples[0].target == Span("end", len(context) - 3)


@pytest.mark.parametrize(
    ("rows", "unanswerable", "unlabelled"),
    [
        ([{"answer": ""}, {"answer": "a"}], [True, False], [False, False]),
        ([{"answer": ""}, {"answer": None}], [False, False], [True, True]),
        ([{"is_impossible": True}, {"is_impossible": "False"}], [True, False], [False, True]),
    ],
)
def test_an_empty_answer_is_no_answer_only_if_the_file_shows_that(read, rows, unanswerable, unlabelled):
    examples = read(lines({"question": "q", "context": "a"} | row for row in rows)).examples
    assert [example.unanswerable for example in examples] == unanswerable
    assert [not example.labelled for example in examples] == unlabelled


def test_an_unlabelled_file_cannot_be_trained_on_and_its_other_columns_are_listed(read):
    with pytest.raises(InputError, match=r"no answers for 1 question,.*'gold'.*--answer_column.*predict"):
        read("question,context,gold\nq,a,a\n").labelled_examples()


def with_absent_answers(count):
    return delimited([HEADER, *([n, "q", "a b", "z" if n < count else "b"] for n in range(10))])


def test_one_summary_gives_the_counts_and_a_few_records(read, caplog):
    reading = read(with_absent_answers(2))
    assert (len(reading.repaired), len(reading.dropped)) == (8, 2)
    assert reading.examples[0].answers == (Span("z", None),)
    assert not reading.examples[0].unanswerable
    (summary,) = caplog.messages
    assert all(part in summary for part in ("8 had", "2 have no answer", "line 2: 'z'", "line 4: 'b' is at 2"))


def test_strict_and_many_drops_are_errors_but_not_where_offsets_are_unused(read):
    with pytest.raises(InputError, match="--strict"):
        read(with_absent_answers(0), strict=True)
    with pytest.raises(InputError, match="More than a fifth"):
        read(with_absent_answers(3))
    assert len(read(with_absent_answers(10), labels=Labels.SCORING).examples) == 10


def zip_of(name):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(name, CSV)
    return file.getvalue()


BROKEN = {
    "no context column. The columns found are: 'question', 'body'.*--context_column": "question,body\nq,a",
    "no question column. The columns found are: 'a', 'b'": '[{"a": 1, "b": 2}]',
    "'Question' and 'question' could both be": "Question,question,context\na,b,c\n",
    "id 1 is used for two different records .line 2 and line 4": "id,question,context\n1,q,a\n1,q,a\n1,r,a\n",
    "line 3 has 4 cells, but the header has 3": "question,context,answer\nq,a,a\nq,a, b,a\n",
    "line 2 cannot be split into cells": 'question,context,answer\nq,"a b\nc',
    "line 3 ends before its last cell": "question,context,answer\nq,a,a\nq,cut sh",
    "line 2 has no context": "question,context,answer\nq, ,a\n",
    "line 2: the answer's start is 'x'": "question,context,answer,answer_start\nq,a,a,x\n",
    "line 1: there is a list where a text should be": '{"question": "q", "context": "a", "id": ["a"]}',
    "not valid JSON .*line 2": lines(ROWS)[:200],
    "not valid JSON .*line 1 column 1": "```json\n" + lines(ROWS),
    "record 1: 'paragraphs' is missing": '{"data": [{"paragraphs": 3}]}',
    "holds no questions": "\n",
    "it is not text": bytes(range(256)) * 4,
    "line 2 is not valid utf-8": "question,context\nЧто это,Это паром".encode()[:-1],
    "line 3 is not valid utf-8": "question,context\né é,é é\n".encode() + b"q,\xe9\n",
    "gzip data is damaged": gzip.compress(CSV.encode())[:-20],
    "Parquet data is damaged": FILES["parquet"][:-20],
    "damaged xlsx": FILES["xlsx with numbers"][:-200],
    "not an xlsx workbook": zip_of("questions.csv"),
    "both hold questions": xlsx([HEADER, *TABLE], [HEADER, *TABLE]),
    "old .xls": b"\xd0\xcf\x11\xe0" + bytes(100),
    "limit of 64 levels": "[" * 70 + "]" * 70,
    "more than the limit of 64": "[" * 100_000,
    "limit of 5,000,000": json.dumps({"question": "q", "context": "a" * 5_000_001}),
    "limit of 100,000": json.dumps({"question": "q" * 1_000_000, "context": "a"}),
    "limit of 1,000": json.dumps({"id": "1" * 1001, "question": "q", "context": "a"}),
    "from 2 to 9 holds no text": json.dumps({"question": "q", "context": "a b", "answer": {"start": 2, "end": 9}}),
    "2 labels for 1 tokens": lines([{"question": "q", "context": ["a"], "tags": ["B", "O"]}] * 2),
    "Give B, I or O": lines([{"question": ["q"], "context": ["a", "b"], "answer": [1, 0]}] * 2),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_file_gets_its_name_the_place_and_the_cause(read, message):
    with pytest.raises(InputError, match=f"questions.txt: .*{message}"):
        read(BROKEN[message])


HUGE = "x" * 900


@pytest.mark.parametrize(
    "rows",
    [
        [{"id": HUGE, "question": "q", "context": context} for context in "ab"],
        [{"id": HUGE, "question": "q", "context": "a"}],
        [{"context": "a", "qas": [{"id": HUGE * 100, "question": ""}]}],
        [{"question": "q", "context": "a", "answer": {HUGE: 1}}],
        [{"question": "q", "context": "a", "answer": HUGE}],
        [{"question": "q", "context": "a", "answer": "a", "answer_start": HUGE}],
        [{"question": "q", "question" + "_" * 900: "r", "context": "a"}],
        [{HUGE: 1}],
    ],
)
def test_an_error_repeats_only_the_start_of_a_cell(read, rows):
    with pytest.raises(InputError) as refusal:
        read(lines(rows)).labelled_examples()
    assert len(str(refusal.value)) < 600


LEGACY = {
    "cp1251": ("Когда уходит паром?", "Паром уходит от северного причала в семь часов утра.", "в семь часов"),
    "cp1250": ("Kiedy odpływa prom?", "Prom odpływa z północnego nabrzeża o siódmej, gdy świeci słońce.", "o siódmej"),
    "shift_jis": ("フェリーはいつ出ますか。", "フェリーは北の桟橋から七時に出ます。", "七時"),
    "gbk": ("渡轮什么时候出发？", "渡轮每天早上七点从北边的码头出发。", "七点"),
    "cp949": ("배는 언제 떠납니까?", "배는 북쪽 부두에서 아침 일곱 시에 떠납니다.", "일곱 시"),
}


@pytest.mark.parametrize("encoding", LEGACY)
def test_a_code_page_is_detected_and_named_or_can_be_given(read, caplog, encoding):
    question, context, answer = LEGACY[encoding]
    data = delimited([HEADER, ["1", question, context, answer]]).encode(encoding)
    expected = [Example("1", question, context, (Span(answer, context.index(answer)),))]
    assert read(data, encoding=encoding).examples == expected
    assert not caplog.text
    assert read(data).examples == expected
    assert "--encoding" in caplog.text


def test_an_encoding_that_does_not_suit_the_file_is_refused_or_doubted(read, caplog):
    with pytest.raises(InputError, match=r"line 2 is not valid utf-8.*--encoding"):
        read(CSV.encode("cp1252"), encoding="utf-8")
    read(CSV, encoding="latin-1")
    assert "looks like utf-8, but --encoding reads it as latin-1" in caplog.text


@pytest.mark.parametrize(
    "pack", [gzip.compress, lambda data: xlsx([[data[:30_000].decode() + str(n)] for n in range(70)])]
)
def test_a_file_that_unpacks_past_the_limit_is_refused(read, monkeypatch, pack):
    monkeypatch.setattr(base, "MAX_BYTES", 1 << 20)
    with pytest.raises(InputError, match="limit of 1 MiB"):
        read(pack(b"a" * (3 << 20)))


def test_a_missing_library_names_its_extra(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(InputError, match=r"the extra 'xlsx'.* pip install 'openpyxl<4,>=3.1' 'defusedxml<1,>=0.7'"):
        read(FILES["xlsx with numbers"])


@pytest.mark.parametrize(("column", "cell", "warns"), [("", "", False), (",answer_start", ",3", True)])
def test_a_file_with_no_offsets_gets_no_warning_about_them(tmp_path, caplog, column, cell, warns):
    (tmp_path / "q.csv").write_text(f"question,context,answer{column}\nWho?,Members pay.,pay{cell}\n")
    logging.getLogger("squad_job").addHandler(caplog.handler)  # It may have stopped propagating.
    try:
        assert len(read_file(tmp_path / "q.csv", ReadOptions()).repaired) == 1
    finally:
        logging.getLogger("squad_job").removeHandler(caplog.handler)
    assert ("now repaired" in caplog.text) == warns

"""The text of PDFs, Word files, web pages and Markdown, and labels that point at them."""

import csv
import json
import re
import socket
import zipfile
from collections import Counter
from pathlib import Path

import pytest

from squad_job import InputError, read_document, read_examples
from squad_job.data.documents import converter
from squad_job.data.documents.folders import read_documents
from squad_job.data.documents.reading import DocumentReader
from squad_job.data.reading.content import MOST_CHARACTERS
from squad_job.data.reading.reader import ReadOptions, read_file
from tests.documents import PARAGRAPHS, write_docx, write_in_each_format, write_lines, write_pdf


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_same_text_reads_the_same_in_each_format_and_only_a_pdf_has_pages(tmp_path):
    pdf, *others = documents = list(map(read_document, write_in_each_format(tmp_path, PARAGRAPHS[:6])))
    assert all(each.text.split() == " ".join(PARAGRAPHS[:6]).split() for each in documents)
    for page, paragraph in enumerate(PARAGRAPHS[:6], 1):
        start = pdf.text.index(paragraph)  # with no line break inside
        assert pdf.page_of(start) == pdf.page_of(start + len(paragraph) - 1) == page
    assert [each.page_of(5) for each in others] == [None] * 3


def test_a_blank_page_keeps_its_number():
    document = read_document(write_lines("a.pdf", [[], ["Members pay."], [], ["Guests do not."]]))
    assert [document.page_of(document.text.index(word)) for word in ("Members", "Guests")] == [2, 4]


def test_a_web_page_gives_what_a_browser_shows_and_nothing_is_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        Path("saved").write_text(
            f'<!DOCTYPE html SYSTEM "{url}"><link rel=stylesheet href="{url}"><style>p {{color: red}}</style>'
            f'<h1>Fees &amp; dues</h1><script src="{url}"></script><script>secret()</script><!-- secret -->'
            f'<p hidden>secret<p style="display:none">secret<p>Mem<b>bers</b>\n  pay <img src="{url}">£5.'
            "<template>secret</template><table><tr><td>Adult<td>9<tr><td>Child<td>4</table></body></html><p>Late."
        )
        assert " ".join(read_document("saved").text.split()) == "Fees & dues Members pay £5. Adult 9 Child 4 Late."
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_word_files_tables_are_read_in_their_place():
    import docx

    document = docx.Document()
    document.add_heading("Fees")
    for cell, text in zip(document.add_table(1, 2).rows[0].cells, ("Adult", "<9>"), strict=True):
        cell.text = text
    document.add_paragraph("Members pay.", style="List Number")
    document.save("a.docx")
    assert read_document("a.docx").text.split() == ["Fees", "Adult", "<9>", "Members", "pay."]


def test_plain_text_is_not_changed():
    Path("a.txt").write_bytes(b" <b>Members</b>\r\n*pay*.\n")
    assert read_document("a.txt").text == " <b>Members</b>\r\n*pay*.\n"


def unpacking_to(path, size):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive, archive.open("word/document.xml", "w") as member:
        for _ in range(size >> 20):
            member.write(b" " * (1 << 20))


def cut_short(path):
    whole = write_pdf(path, [[each] for each in PARAGRAPHS[:5]]).read_bytes()
    Path(path).write_bytes(whole[: len(whole) // 2])


BAD_FILES = {
    "scan.pdf": (lambda path: write_lines(path, [None, None]), "scanned or blank.*OCR"),
    "locked.pdf": (lambda path: write_pdf(path, [["Members pay."]], encrypt="secret"), "encrypted"),
    "cut.pdf": (cut_short, "damaged PDF"),
    "noise.pdf": (lambda path: Path(path).write_bytes(b"%PDF-1.4\n%%EOF"), "damaged PDF"),
    "long.pdf": (lambda path: write_lines(path, [["a"]] * (converter.MOST_PAGES + 1)), "2,001 pages, past the limit"),
    "bomb.docx": (lambda path: unpacking_to(path, 64 << 20), "unpacks to more than the limit"),
    "cut.docx": (lambda path: Path(path).write_bytes(write_docx(path, ["a"]).read_bytes()[:999]), "damaged DOCX"),
    "old.doc": (lambda path: Path(path).write_bytes(b"\xd0\xcf\x11\xe0" + bytes(99)), "Save it as DOCX"),
    "empty.pdf": (lambda path: Path(path).touch(), "is empty"),
}


def test_a_bad_file_is_left_out_of_a_folder_with_its_cause_and_refused_by_its_own_name():
    Path("docs").mkdir()
    write_pdf("docs/good.pdf", [["Members pay."]])
    write_lines("docs/mixed.pdf", [["Members pay."], None])
    for name, (write, _) in BAD_FILES.items():
        write(f"docs/{name}")
    found, left_out = read_documents(["docs"], DocumentReader(None, None))
    assert [each.name for each in found] == ["docs/good.pdf", "docs/mixed.pdf"]
    assert "pages are scanned, and only the others are read: 2." in left_out.pop("docs/mixed.pdf")
    assert left_out.keys() == {f"docs/{name}" for name in BAD_FILES}
    for name, (_, cause) in BAD_FILES.items():
        assert re.search(cause, left_out[f"docs/{name}"]), name
        with pytest.raises(InputError, match=f"docs/{name}.*{cause}"):
            read_documents([f"docs/{name}"], DocumentReader(None, None))


def test_a_file_that_needs_too_much_memory_ends_only_its_own_reading(tmp_path, monkeypatch):
    capped = Path(converter.__file__).read_text().replace("= 2 << 30,", "= 200 << 20,")
    (tmp_path / "capped.py").write_text(capped)
    monkeypatch.setattr(converter, "__file__", str(tmp_path / "capped.py"))
    Path("docs").mkdir()
    Path("docs/a.html").write_text("<p>a" * 2_000_000)
    Path("docs/b.html").write_text("<p>Members pay.")
    found, left_out = read_documents(["docs"], DocumentReader(None, None))
    assert [each.text for each in found] == ["Members pay."] and list(left_out) == ["docs/a.html"]


def test_the_text_is_cached_by_the_files_content(monkeypatch):
    first = read_document(write_pdf("a.pdf", [["Members pay."], ["Guests do not."]]), cache_dir="cache")
    Path("a.pdf").rename("b.pdf")
    assert read_document(write_pdf("a.pdf", [["All pay."]]), cache_dir="cache").text == "All pay."
    monkeypatch.delattr(DocumentReader, "_convert")
    again = read_document("b.pdf", cache_dir="cache")
    assert (again.name, again.text, again.page_starts) == ("b.pdf", first.text, first.page_starts)


def test_the_words_of_real_contracts_are_read(real_data):
    found, left_out = read_documents([str(real_data / "nda" / "pdf")], DocumentReader(None, None))
    ours = {Path(each.name).name: Counter(re.findall(r"\w+", each.text.lower())) for each in found}
    contracts = map(json.loads, (real_data / "nda" / "expected.jsonl").read_text().splitlines())
    theirs = {each["file"]: Counter(re.findall(r"\w+", each["text"].lower())) for each in contracts}
    shared = sum((words & ours[name]).total() for name, words in theirs.items())
    assert not left_out and shared > 0.99 * sum(words.total() for words in theirs.values())


def write_sheet(path, rows):
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows([("document", "question", "answer"), *rows])
    return path


def test_a_label_is_found_across_the_line_breaks_and_hyphens_of_a_pdf():
    lines = [
        "This agreement is between the Harbour Trust and Northern Inter-",
        "national Shipping Limited, and it binds every one of the third-",
        "party carriers that dock here. It is governed by the laws of New",
        "York, as the Trust’s own counsel has advised them all to agree.",
    ]
    Path("labels/docs").mkdir(parents=True)
    write_lines("labels/docs/a.pdf", [["Cover"], lines])
    answers = ["Northern International Shipping Limited", "third-party carriers", "New York", "the Trust's own counsel"]
    rows = [
        (name, f"{n}?", each)
        for n, (name, each) in enumerate(zip(["docs/a.pdf", "docs\\a.pdf"] * 2, answers, strict=True))
    ]
    examples = read_examples(write_sheet("labels/sheet.csv", rows))
    text = read_document("labels/docs/a.pdf").text
    assert all(each.context == text and each.document.page_of(each.target.start) == 2 for each in examples)
    letters = [re.sub(r"\W", "", text[each.target.start :][: len(each.target.text)]) for each in examples]
    assert letters == [re.sub(r"\W", "", each) for each in answers]


def test_a_sheet_names_its_missing_documents_and_a_column_of_texts_is_still_read_as_texts():
    write_pdf("a.pdf", [["Members pay."]])
    with pytest.raises(InputError, match=r"(?s)1 of its 2 documents cannot be read.*relative.*gone\.pdf"):
        read_examples(write_sheet("sheet.csv", [("a.pdf", "Who?", "Members"), ("gone.pdf", "Who?", "")]))
    (example,) = read_examples(write_sheet("texts.csv", [("Members pay.", "Who?", "Members")]))
    assert (example.context, example.document) == ("Members pay.", None)


def test_a_tag_that_markdown_only_mentions_stays_text():
    Path("a.md").write_text(
        "Use a <script> tag, <b>or</b> a List<String>.<br>\n\nNot <script>this</script>.\n\nThe fee is 5."
    )
    assert " ".join(read_document("a.md").text.split()) == "Use a <script> tag, or a List<String>. Not . The fee is 5."


def test_a_pdf_with_too_much_text_is_refused_as_it_is_converted(monkeypatch):
    assert MOST_CHARACTERS["context"] == converter.MOST_CHARACTERS
    monkeypatch.setattr(converter, "MOST_CHARACTERS", 500)
    with pytest.raises(converter.Refused, match="past the limit of 500 characters"):
        converter.convert_pdf(write_pdf("a.pdf", [[each] for each in PARAGRAPHS[:2]]).read_bytes())


def test_a_path_is_never_taken_for_a_context_and_the_sheets_encoding_is_not_the_documents():
    with pytest.raises(InputError, match="2 of its 2 documents cannot be read"):
        read_examples(write_sheet("sheet.csv", [("../gone/a", "Who?", ""), ("a.doc", "Who?", "")]))
    Path("a.txt").write_text("Müller pays “all”.", "utf-8")
    Path("sheet.csv").write_text("document,question,answer\na.txt,Who?,Müller\n", "cp1252")
    assert read_file("sheet.csv", ReadOptions(encoding="cp1252")).examples[0].context == "Müller pays “all”."


@pytest.mark.parametrize(("answer", "before"), [("Target", "Acme and "), ("5", "It lasts "), ("Acme", "2500 for ")])
def test_a_corrected_answer_is_not_drawn_to_a_worse_match_near_the_old_offset(answer, before):
    context = "Acme and Target agree. It lasts 5 years. The sales target is 2500 for Acme."
    old = context.index("sales")
    Path("draft.csv").write_text(
        f"question,context,answer,answer_start,model_answer\nWho?,{context},{answer},{old},sales\n"
    )
    assert read_examples("draft.csv")[0].target.start == context.index(before) + len(before)

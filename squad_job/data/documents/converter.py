"""Converts PDF, DOCX, HTML and Markdown to text, in a process of its own.

A small file can unpack to gigabytes, or crash a parser. Here that ends only this process, whose memory and time are
capped. It runs as a script, and imports nothing of the package, so that it starts quickly.

A request is a line with the format and the size, and then the file's bytes. The reply is a line of JSON.
"""

import html
import io
import json
import re
import resource
import signal
import sys
import zipfile
from collections.abc import Callable, Sequence
from typing import Any

MOST_PAGES, MOST_CHARACTERS = 2000, 5_000_000
MOST_XML_BYTES = 32 << 20  # in a DOCX file, unpacked. Its pictures are never unpacked.
MOST_MEMORY_BYTES, MOST_SECONDS = 2 << 30, 120
_MOST_STAMPED_CHARACTERS = 100  # A scanned page may have this much real text, such as its number.
_COPY_AGAIN = "If it was cut short, copy it again."


class Refused(Exception):
    """Says why a file cannot be read, and how to fix that."""


def convert_pdf(content: bytes) -> dict[str, Any]:
    import pypdfium2

    # PDFium would give the pages that are left, with no word of the others.
    if b"%%EOF" not in content or b"endobj" in content.rpartition(b"%%EOF")[2]:
        raise Refused(f"it is a damaged PDF, whose end is missing. {_COPY_AGAIN}")
    try:
        with pypdfium2.PdfDocument(content) as pdf:
            if len(pdf) > MOST_PAGES:
                raise Refused(f"it has {len(pdf):,} pages, past the limit of {MOST_PAGES:,}. Split it.")
            pages, characters = [], 0
            for page in pdf:
                pages.append(_read_page(page))
                if (characters := characters + len(pages[-1][0].replace("\r", ""))) > MOST_CHARACTERS:
                    raise Refused(f"its text is past the limit of {MOST_CHARACTERS:,} characters. Split it.")
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise Refused("it is encrypted. Open it with its password, and save a copy without one.") from None
        raise Refused(f"it is a damaged PDF. {_COPY_AGAIN}") from None
    if all(is_scanned or not text.strip() for text, is_scanned in pages):
        raise Refused("its pages are scanned or blank, so it has no text. Run it through OCR, such as OCRmyPDF.")
    scanned = [number for number, (_, is_scanned) in enumerate(pages, 1) if is_scanned]
    return {"pages": [text for text, _ in pages], "scanned_pages": scanned}


def _read_page(page: Any) -> tuple[str, bool]:
    """Returns a page's text, and whether it is scanned: pictures cover over half of it, and it has hardly any text."""
    from pypdfium2.raw import FPDF_PAGEOBJ_FORM, FPDF_PAGEOBJ_IMAGE

    text, covered = page.get_textpage().get_text_range(), 0.0
    if len(text.strip()) <= _MOST_STAMPED_CHARACTERS and any(page.get_objects([FPDF_PAGEOBJ_IMAGE])):
        # A picture may lie inside a form, and only the outermost one's bounds are in the page's units.
        for picture in page.get_objects([FPDF_PAGEOBJ_IMAGE, FPDF_PAGEOBJ_FORM], max_depth=1):
            left, bottom, right, top = picture.get_bounds()
            covered += (right - left) * (top - bottom)
    is_scanned = 2 * covered > page.get_width() * page.get_height()
    page.close()
    return text, is_scanned


def convert_docx(content: bytes) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            sizes = {member.filename: member.file_size for member in archive.infolist()}
    except zipfile.BadZipFile:
        raise Refused(f"it is a damaged DOCX or zip file. {_COPY_AGAIN}") from None
    if not any(name.startswith("word/") for name in sizes):
        raise Refused("it is a zip archive, but not a Word document. Unzip it, or save it as PDF or DOCX.")
    if sum(size for name, size in sizes.items() if name.endswith((".xml", ".rels"))) > MOST_XML_BYTES:
        raise Refused(f"its text unpacks to more than the limit of {MOST_XML_BYTES >> 20} MiB. Split it.")
    import mammoth

    # With a style map, lists would be numbered from 1, and not as Word shows them.
    options = {"include_default_style_map": False, "include_embedded_style_map": False, "external_file_access": False}
    page = mammoth.convert_to_html(io.BytesIO(content), convert_image=lambda image: [], **options).value
    return convert_html(page.encode())


def convert_markdown(content: bytes) -> dict[str, Any]:
    from markdown_it import MarkdownIt

    markdown = MarkdownIt("commonmark").enable("table")
    markdown.add_render_rule("html_inline", _inline_html)
    return convert_html(markdown.render(content.decode()).encode())


def _inline_html(renderer: Any, tokens: Sequence[Any], number: int, options: Any, environment: dict[str, Any]) -> str:
    """Keeps a tag as text if its paragraph never closes it, as in "a List<String>" or "use a <script> tag"."""
    if environment.get("paragraph") is not tokens:
        closed = {each.content.lower().strip("</> ") for each in tokens if each.content.startswith("</")}
        environment.update(paragraph=tokens, markup=closed | {"br", "img", "wbr", "hr"})
    tag = tokens[number].content
    name = re.match(r"<([\w-]+)", tag)
    return tag if not name or name[1].lower() in environment["markup"] else html.escape(tag)


def convert_html(content: bytes) -> dict[str, Any]:
    """Gives the text that a browser would show, with no script run and no style sheet applied."""
    import lxml.html
    from inscriptis.css_profiles import STRICT_CSS_PROFILE
    from inscriptis.html_engine import Inscriptis
    from inscriptis.model.config import ParserConfig

    parser = lxml.html.HTMLParser(encoding="utf-8", huge_tree=True, remove_comments=True)
    # A browser shows what follows these end tags, and lxml would drop it.
    tree = lxml.html.document_fromstring(re.sub(rb"(?i)</(body|html)\s*>", b"", content) + b"<p>", parser)
    if errors := parser.error_log.filter_from_fatals():
        raise ValueError(errors[0].message)
    for hidden in tree.xpath("//body//*[@hidden] | //body//noscript | //body//iframe"):
        hidden.drop_tree()
    for part in tree.iter("table", "tr", "caption"):  # Laid out side by side, two cells' lines would be interleaved.
        part.tag = "div"
    for cell in tree.iter("td", "th"):
        cell.tag, cell.tail = "span", f" {cell.tail or ''}"
    lines = Inscriptis(tree, ParserConfig(css=STRICT_CSS_PROFILE)).get_text().splitlines()
    return {"text": re.sub(r"\n{3,}", "\n\n", "\n".join(line.strip() for line in lines)).strip()}


_CONVERTERS: dict[str, Callable[[bytes], dict[str, Any]]] = {
    "PDF": convert_pdf,
    "DOCX": convert_docx,
    "HTML": convert_html,
    "Markdown": convert_markdown,
}


def _reply_to(format_name: str, content: bytes) -> dict[str, Any]:
    try:
        return _CONVERTERS[format_name](content)
    except Refused as error:
        return {"refused": str(error)}
    except ImportError as error:
        return {"missing": str(error)}
    except MemoryError:
        raise
    except Exception as error:  # The libraries pass on whatever their parsers raise.
        return {"refused": f"it is a damaged {format_name} file ({str(error)[:100]!r}). Save it again."}


def main() -> None:
    hard_limit = resource.getrlimit(resource.RLIMIT_AS)[1]
    if not 0 <= hard_limit < MOST_MEMORY_BYTES:
        resource.setrlimit(resource.RLIMIT_AS, (MOST_MEMORY_BYTES, hard_limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.setrecursionlimit(5000)  # lxml lets elements nest 2,048 deep.
    while header := sys.stdin.buffer.readline():
        format_name, size = header.decode().split()
        signal.alarm(MOST_SECONDS)
        print(json.dumps(_reply_to(format_name, sys.stdin.buffer.read(int(size)))), flush=True)
        signal.alarm(0)


if __name__ == "__main__":
    main()

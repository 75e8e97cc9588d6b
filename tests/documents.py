"""Writes documents with other libraries than those that read them."""

import html
import io
import json
from pathlib import Path

from tests import tiny

PARAGRAPHS = [each["context"] for one in json.loads(tiny.TRAIN.read_text())["data"] for each in one["paragraphs"]]


def write_pdf(path, pages, **options):
    """Typesets each page's paragraphs, so that the lines break wherever they are full."""
    from reportlab.lib.styles import getSampleStyleSheet
    from reportlab.platypus import PageBreak, Paragraph, SimpleDocTemplate

    style, story = getSampleStyleSheet()["BodyText"], []
    for page in pages:
        story += [*(Paragraph(html.escape(each), style) for each in page), PageBreak()]
    SimpleDocTemplate(str(path), **options).build(story[:-1])
    return Path(path)


def write_lines(path, pages):
    """Draws each page's lines as they are given. A page that is None is a scan."""
    from PIL import Image
    from reportlab.lib.utils import ImageReader
    from reportlab.pdfgen.canvas import Canvas

    canvas = Canvas(str(path), pagesize=(600, 800))
    for lines in pages:
        if lines is None:
            Image.new("L", (60, 80), 200).save(picture := io.BytesIO(), "PNG")
            canvas.drawImage(ImageReader(picture), 0, 0, 600, 800)
        for number, line in enumerate(lines or ()):
            canvas.drawString(40, 760 - 14 * number, line)
        canvas.showPage()
    canvas.save()
    return Path(path)


def write_docx(path, paragraphs):
    import docx

    document = docx.Document()
    for each in paragraphs:
        document.add_paragraph(each)
    document.save(str(path))
    return Path(path)


def write_in_each_format(folder, paragraphs):
    """Writes the same text four times. The PDF has a page for each paragraph."""
    folder.mkdir(exist_ok=True)
    body = "".join(f"<p>{html.escape(each)}</p>" for each in paragraphs)
    (folder / "town.html").write_text(f"<!doctype html><title>t</title><script>let a = 'in script'</script>{body}")
    (folder / "town.md").write_text("\n\n".join(each.replace(" the ", " *the* ", 1) for each in paragraphs))
    pdf, word = (
        write_pdf(folder / "town.pdf", [[each] for each in paragraphs]),
        write_docx(folder / "town.docx", paragraphs),
    )
    return [pdf, word, folder / "town.html", folder / "town.md"]

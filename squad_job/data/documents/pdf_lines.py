"""Joins a PDF's lines into running text, as a PDF has no paragraphs, and breaks its lines wherever they are full."""

import re
from collections.abc import Sequence
from itertools import accumulate

import regex

# PDFium puts this in the place of a hyphen that ends a line, and of the line break.
_LINE_END_HYPHEN = "\ufffe"
_BROKEN_WORD = regex.compile(rf"(?<!\w)(\w*+){_LINE_END_HYPHEN}(?=(\w*))")
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\u3000-\u303f\u30fc\uff00-\uff60]{2}")
_LIGATURES = str.maketrans({"ﬀ": "ff", "ﬁ": "fi", "ﬂ": "fl", "ﬃ": "ffi", "ﬄ": "ffl", "\x02": _LINE_END_HYPHEN})
_FULL_SHARE = 0.75  # of the length of a page's long lines. A shorter line ends its paragraph.


def running_text(pages: Sequence[str]) -> tuple[str, tuple[int, ...]]:
    """Returns the text, and the offset at which each page begins."""
    pages = [page.translate(_LIGATURES).replace("\xad\r\n", "") for page in pages]
    unbroken = re.sub(rf"(?<!\w)\w*{_LINE_END_HYPHEN}\w*", " ", "\n".join(pages)).lower()
    words = {*re.findall(r"\w+", unbroken), *re.findall(r"(?<!\w)(?=(\w+-\w+))", unbroken)}

    def mended(found: regex.Match[str]) -> str:
        return found[1] + "-" * _keeps_hyphen(found[1], found[2], words)

    texts = [_BROKEN_WORD.sub(mended, _unwrapped(page)) for page in pages]
    return "".join(texts).rstrip(), tuple(accumulate(map(len, texts[:-1]), initial=0))


def _keeps_hyphen(first: str, second: str, words: set[str]) -> bool:
    """Tells "third-party" from "infor-mation", by how the document writes those words elsewhere."""
    if f"{first}-{second}".lower() in words:
        return True
    if (first + second).lower() in words:
        return False
    is_in_one_case = second.islower() or (first + second).isupper()
    return not (is_in_one_case and (first + second).isalpha()) or {first.lower(), second.lower()} <= words


def _unwrapped(page: str) -> str:
    """Joins each full line to the next, and ends the others with a line break."""
    lines = [line.strip() for line in page.splitlines() if line.strip()]
    lengths = sorted(len(part) for line in lines for part in line.split(_LINE_END_HYPHEN))
    full = _FULL_SHARE * lengths[len(lengths) * 9 // 10] if lengths else 0

    def ending(line: str, following: str) -> str:
        if line.endswith(_LINE_END_HYPHEN):
            return ""
        if len(line.rpartition(_LINE_END_HYPHEN)[2]) < full:
            return "\n"
        is_one_word = line[-1] == "-" and line[-2:-1].isalnum() and following[:1].isalnum()
        return "" if is_one_word or _UNSPACED.fullmatch(line[-1] + following[:1]) else " "

    return "".join(line + ending(line, following) for line, following in zip(lines, [*lines[1:], ""], strict=False))

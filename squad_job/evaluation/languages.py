"""Normalises and tokenizes answers for scoring, by the rules of SQuAD, MLQA, JSQuAD or KorQuAD."""

import re
import string
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

from squad_job.data.examples import Example
from squad_job.evaluation.language_sample import Sample

_ENGLISH = r"\b(a|an|the)\b"
# MLQA removes the Arabic article wherever it stands, inside a word too. Hindi and Chinese have none.
_ARTICLES = {
    "squad": _ENGLISH,
    "en": _ENGLISH,
    "de": r"\b(ein|eine|einen|einem|eines|einer|der|die|das|den|dem|des)\b",
    "es": r"\b(un|una|unos|unas|el|la|los|las)\b",
    "vi": r"\b(của|là|cái|chiếc|những)\b",
    "ar": "ال",
}
_NO_ASCII_PUNCTUATION = str.maketrans("", "", string.punctuation)
# KorQuAD splits words at these. Other ASCII punctuation joins them, and all else stays, “ and 「 too.
_KOREAN_BREAKS = str.maketrans(dict.fromkeys("'\"()<>‘’\u3008\u3009\u300a\u300b", " "))
_HAN = "[\u4e00-\u9fa5]"


def words_of(text: str, language: str) -> list[str]:
    """Returns the normalised words, which an exact match compares."""
    if language == "ja":
        return text.lower().rstrip("。").split()  # JGLUE's scorer keeps all other punctuation.
    if language == "ko":
        text = text.translate(_KOREAN_BREAKS)
    text = text.lower().translate(_NO_ASCII_PUNCTUATION)
    if language not in ("squad", "ko"):
        text = "".join(character for character in text if not unicodedata.category(character).startswith("P"))
    if language in _ARTICLES:
        text = re.sub(_ARTICLES[language], " ", text)
    if language == "zh":
        text = re.sub(_HAN, r" \g<0> ", text)
    return text.split()


def normalised(text: str, language: str) -> str:
    return " ".join(words_of(text, language))


def units_of(words: list[str], language: str) -> Sequence[str]:
    """Gives what F1 counts: words, or characters for KorQuAD and JSQuAD. Only JSQuAD counts the spaces too."""
    if language == "ja":
        return " ".join(words)
    return "".join(words) if language == "ko" else words


@lru_cache(maxsize=8)  # A context's questions come together.
def count_words(text: str) -> int:
    """Counts words, and each Chinese character as one."""
    return len(re.sub(_HAN, " x ", text).split())


def sample_of(examples: Sequence[Example]) -> Sample:
    contexts = list(dict.fromkeys(example.context for example in examples))
    return Sample(" ".join(context[:500] for context in contexts[:: len(contexts) // 200 + 1]))


def language_hint(examples: Sequence[Example], language: str) -> str | None:
    """Returns a warning if the scoring rules in use do not suit the text's language."""
    sample = sample_of(examples)
    found = sample.language
    if language != "squad":
        if found == language or not (found or sample.lacks_the_script_of(language)):
            return None
        better = "squad" if found in (None, "en") else found
        return f"These scores follow the rules for {language}, but the text is not in it. Pass --language {better}."
    if sample.is_unspaced:
        return "This text has no spaces between words, so F1 is little more than exact match. No --language covers it."
    if found in (None, "en"):
        return None
    return f"SQuAD's scoring rules are made for English. For this text, pass --language {found}."

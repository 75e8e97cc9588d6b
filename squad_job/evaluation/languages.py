"""Normalises answers by the rules of SQuAD, MLQA, JSQuAD or KorQuAD, and detects which rules a text needs."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from squad_job.data.examples import Example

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

_SCRIPTS = dict.fromkeys(("en", "de", "es", "vi"), "[a-z]") | {
    "ar": "[\u0600-\u06ff]",
    "hi": "[\u0900-\u097f]",
    "ko": "[\uac00-\ud7a3]",
    "zh": "[\u4e00-\u9fff]",
    "ja": "[\u3041-\u30ff\u4e00-\u9fff]",
}
# Many languages share a script, and neighbours share some words: Catalan has "el", Welsh "y", Danish "der" and Marathi
# "की". So each of a language's patterns must match a minimum share of the words.
_COMMON_WORDS = {
    "en": ("the", "and|of|is|was|to"),
    "de": ("der|die|das|den|dem", "und|von|ist|wurde|nicht"),
    "es": ("el|del", "y|los|las"),
    "vi": ("của|và|là", "các|được|những|một|không"),
    "ar": ("[وب]?ال..+", "في|من|على|إلى|أن"),
    "hi": ("के|की|का|में|से", "है|हैं|था|थे|थी|और"),
}
_MIN_WORD_SHARE = 0.015
_MIN_LETTER_SHARE = 0.3
_STRAY_SHARE = 0.02  # Up to this share of the letters may be foreign, as in a quoted name.
_KANA = "[\u3041-\u30fa]"
# Letters that rule a language out: kana for Chinese, and for Arabic those that Persian, Urdu and Pashto add.
_RULED_OUT_BY = {"zh": _KANA, "ar": "[\u0679-\u06d5]"}
_UNSPACED = "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]"  # Thai, Lao, Burmese and Khmer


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


class Sample(NamedTuple):
    """Counts of a text's words and letters, from which its language is detected."""

    words: Counter[str]
    letters: Counter[str]

    @property
    def language(self) -> str | None:
        """Returns the language's code, or None if unsure. Latin is tried last, as any text may quote English."""
        return next((code for code in reversed(_SCRIPTS) if self._is_in(code)), None)

    def _is_in(self, code: str) -> bool:
        return (
            _share(self.letters, _SCRIPTS[code]) > _MIN_LETTER_SHARE
            and (code != "ja" or _share(self.letters, _KANA) > _STRAY_SHARE)
            and not (code in _RULED_OUT_BY and _share(self.letters, _RULED_OUT_BY[code]) > _STRAY_SHARE)
            and all(_share(self.words, words) > _MIN_WORD_SHARE for words in _COMMON_WORDS.get(code, ()))
        )


def _share(counts: Counter[str], pattern: str) -> float:
    matches = re.compile(pattern).fullmatch
    return sum(count for item, count in counts.items() if matches(item)) / max(counts.total(), 1)


def sample_of(examples: Sequence[Example]) -> Sample:
    """Counts the words and letters at the start of up to 200 evenly spaced contexts."""
    contexts = list(dict.fromkeys(example.context for example in examples))
    text = " ".join(context[:500] for context in contexts[:: len(contexts) // 200 + 1])
    text = unicodedata.normalize("NFKC", text).lower()
    # `\w` would break a Hindi word at each vowel sign.
    words = "".join(c if unicodedata.category(c)[0] in "LM" else " " for c in text).split()
    return Sample(Counter(words), Counter("".join(words)))


def language_hint(examples: Sequence[Example], language: str) -> str | None:
    """Returns a warning if the scoring rules in use do not suit the text's language."""
    sample = sample_of(examples)
    found = sample.language
    if language != "squad":
        lacks_its_script = sample.letters and _share(sample.letters, _SCRIPTS[language]) < _STRAY_SHARE
        if found == language or not (found or lacks_its_script):
            return None
        better = "squad" if found in (None, "en") else found
        return f"These scores follow the rules for {language}, but the text is not in it. Pass --language {better}."
    if _share(sample.letters, _UNSPACED) > _MIN_LETTER_SHARE:
        return "This text has no spaces between words, so F1 is little more than exact match. No --language covers it."
    if found in (None, "en"):
        return None
    return f"SQuAD's scoring rules are made for English. For this text, pass --language {found}."

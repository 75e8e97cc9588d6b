"""Detects the languages that have scoring rules, by script and common words. If unsure, it detects none."""

import re
import unicodedata
from collections import Counter

_LATIN = "[a-z]"
_SCRIPTS = dict.fromkeys(("en", "de", "es", "vi"), _LATIN) | {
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


class Sample:
    def __init__(self, text: str) -> None:
        text = unicodedata.normalize("NFKC", text).lower()
        # `\w` would break a Hindi word at each vowel sign.
        self._words = Counter("".join(c if unicodedata.category(c)[0] in "LM" else " " for c in text).split())
        self._letters = Counter("".join(self._words.elements()))

    @property
    def language(self) -> str | None:
        """Returns the language's code, or None. Other scripts are tried before Latin, as any text may quote English."""
        return next((code for code in reversed(_SCRIPTS) if self._is_in(code)), None)

    @property
    def is_unspaced(self) -> bool:
        """Tells whether the text is in a script that has no spaces, and that no scoring rules cover."""
        return _share(self._letters, _UNSPACED) > _MIN_LETTER_SHARE

    def lacks_the_script_of(self, code: str) -> bool:
        return bool(self._letters) and _share(self._letters, _SCRIPTS[code]) < _STRAY_SHARE

    def _is_in(self, code: str) -> bool:
        return (
            _share(self._letters, _SCRIPTS[code]) > _MIN_LETTER_SHARE
            and (code != "ja" or _share(self._letters, _KANA) > _STRAY_SHARE)
            and not (code in _RULED_OUT_BY and _share(self._letters, _RULED_OUT_BY[code]) > _STRAY_SHARE)
            and all(_share(self._words, words) > _MIN_WORD_SHARE for words in _COMMON_WORDS.get(code, ()))
        )


def _share(counts: Counter[str], pattern: str) -> float:
    matches = re.compile(pattern).fullmatch
    return sum(count for item, count in counts.items() if matches(item)) / max(counts.total(), 1)

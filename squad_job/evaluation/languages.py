"""How an answer is cut into words for scoring: SQuAD's rules, or the MLQA benchmark's for a language."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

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
_COMMON_WORDS = {
    "en": {"the", "and", "of", "is", "was"},
    "de": {"der", "und", "von", "ist", "wurde"},
    "es": {"el", "los", "las", "del", "y"},
    "vi": {"của", "và", "là", "các", "được"},
}
_SCRIPTS = {"ar": "[\u0600-\u06ff]", "hi": "[\u0900-\u097f]", "zh": "[\u4e00-\u9fa5]"}
_UNSPACED = "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff]"  # Thai, Lao, Burmese, Khmer and kana


def words_of(text: str, language: str) -> list[str]:
    text = text.lower().translate(_NO_ASCII_PUNCTUATION)
    if language != "squad":
        text = "".join(character for character in text if not unicodedata.category(character).startswith("P"))
    if language in _ARTICLES:
        text = re.sub(_ARTICLES[language], " ", text)
    if language == "zh":
        text = re.sub(_SCRIPTS["zh"], r" \g<0> ", text)
    return text.split()


@lru_cache(maxsize=8)  # A context's questions come together.
def count_words(text: str) -> int:
    """A Chinese character counts as a word."""
    return len(re.sub(_SCRIPTS["zh"], " x ", text).split())


def language_hint(examples: Sequence[Example], language: str) -> str | None:
    """Advice, if SQuAD's rules are in use on text that they do not suit."""
    if language != "squad":
        return None
    sample = " ".join(example.context[:500] for example in examples[:: len(examples) // 200 + 1]).lower()
    letters = max(sum(character.isalpha() for character in sample), 1)
    if len(re.findall(_UNSPACED, sample)) > 0.2 * letters:
        return "This text has no spaces between words, so F1 is little more than exact match. No --language covers it."
    likely = next((code for code, script in _SCRIPTS.items() if len(re.findall(script, sample)) > 0.3 * letters), None)
    if likely is None:
        words = Counter(re.findall(r"\w+", sample))
        hits = {code: sum(words[word] for word in common) for code, common in _COMMON_WORDS.items()}
        best = max(hits, key=hits.__getitem__)
        likely = best if best != "en" and hits[best] > max(0.04 * words.total(), 2) else None
    return likely and f"SQuAD's scoring rules are made for English. For this text, pass --language {likely}."

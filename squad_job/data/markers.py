"""Recognises the words that data sets put in place of an answer to say that there is none."""

import re

_CODES = {"cannotanswer", "answernotfound", "noanswer", "noanswerpresent", "notanswerable", "unanswerable"}


def is_marker(text: str, context: str) -> bool:
    """Tells whether an answer's text means "no answer".

    Plain words that the context has are a real answer. A code is not: QuAC and SubjQA append theirs to each context.
    """
    if len(text) > 30 or re.sub(r"[\W_]", "", text).lower() not in _CODES:
        return False
    is_code = re.fullmatch(r"CANNOTANSWER|ANSWERNOTFOUND|NO_?ANSWER|\[.*\]|<.*>", text.strip())
    return bool(is_code) or text.strip(" .").lower() not in context.lower()


def is_placeholder(text: str) -> bool:
    """Tells whether a text only fills the answer's cell of a question that is marked as unanswerable."""
    return re.sub(r"[\W_]", "", text).lower() in _CODES | {"", "na", "nan", "none", "null", "unknown", "impossible"}

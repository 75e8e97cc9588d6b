"""Reads a --question_file, which has one question on each line."""

from squad_job.data.reading.content import MOST_CHARACTERS, errors_with_name, read_bytes
from squad_job.errors import InputError
from squad_job.runtime.text import decoded

# Some of these hold nothing but ASCII, or would pass for the text that --encoding names.
_NOT_PLAIN_TEXT = ("%PDF-", "PK\x03\x04", "{", "[")


def read_questions(name: str, encoding: str | None) -> list[str]:
    """Lists the questions. A repeated one counts once."""
    with errors_with_name(name):
        text = decoded(read_bytes(name), name, encoding, formats="plain text")
    questions = list(dict.fromkeys(filter(None, map(str.strip, text.splitlines()))))
    if not questions or text.startswith(_NOT_PLAIN_TEXT) or max(map(len, questions)) > MOST_CHARACTERS["question"]:
        raise InputError(f"{name} must be plain text, with one question on each line. For other files, use --input.")
    return questions

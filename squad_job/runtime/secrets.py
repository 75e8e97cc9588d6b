"""Recognises secrets by their names, so that none is logged, stored or sent in the clear."""

import os
import re

_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|API_?KEY|ACCESS_KEY)(_|$)", re.IGNORECASE)


def is_secret(variable: str) -> bool:
    return bool(_SECRET_NAME.search(variable))


def without_secrets(text: str) -> str:
    """Masks the tokens and passwords that another library's message may quote."""
    for name, value in os.environ.items():
        if is_secret(name) and len(value) > 3:
            text = text.replace(value, f"${name}")
    text = re.sub(r"(?<=://)[^/\s]+@", "***@", text)
    return re.sub(r"(?i)([?&][\w-]*(signature|sig|token|credential|key))=[^&\s]+", r"\1=***", text)

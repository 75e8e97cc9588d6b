"""Reads and writes a card's YAML front matter.

huggingface_hub's `ModelCard` is not used, as it drops the user's comments and turns the language code `no` into false.
"""

import re
from typing import Any

import yaml

INDEX = "model-index"
LIST_KEYS = ("language", "tags", "datasets")  # merged item by item
_FRONT_MATTER = re.compile(r"\A\ufeff?\s*---[ \t]*\r?\n(.*?\n)---[ \t]*(?:\r?\n|\Z)", re.DOTALL)


class _HubLoader(yaml.SafeLoader):
    """Reads `no`, the code for Norwegian, as text. The Hub follows YAML 1.2, which has only `true` and `false`."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [resolver for resolver in resolvers if not resolver[0].endswith(":bool") or first in "tTfF"]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def split_card(card: str) -> tuple[dict[str, Any], str]:
    """Returns a card's metadata and its text. Front matter that cannot be parsed counts as text."""
    head = _FRONT_MATTER.match(card)
    try:
        metadata = yaml.load(head[1], _HubLoader) if head else None
    except (yaml.YAMLError, ValueError):
        metadata = None
    if not (head and isinstance(metadata, dict)):
        return {}, card
    if isinstance(languages := metadata.get("language"), list):  # Release 1.1.0 wrote `no` as `false`.
        metadata["language"] = ["no" if each is False else each for each in languages]
    return metadata, card[head.end() :]


def joined_card(metadata: dict[str, Any], text: str, earlier: str = "") -> str:
    """Joins metadata and text. It keeps the `earlier` card's YAML comments, and the layout of its unchanged keys."""
    if not metadata:
        return text
    head = _FRONT_MATTER.match(earlier)
    edited = f"---\n{_edited(head[1], metadata)}---\n{text}" if head and split_card(earlier)[0] else ""
    # Keys that share a line or an alias cannot be replaced one by one.
    return edited if split_card(edited)[0] == metadata else f"---\n{dumped(metadata)}---\n{text}"


def dumped(value: Any) -> str:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True, width=120)


def items_of(key: str, value: Any) -> list[Any]:
    return value if key in LIST_KEYS and isinstance(value, list) else [value]


def results_in(metadata: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the results in the model-index, which a user may have written in any shape."""
    return [result for model in dicts_in(metadata.get(INDEX)) for result in dicts_in(model.get("results"))]


def dicts_in(value: Any) -> list[dict[str, Any]]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _edited(head: str, metadata: dict[str, Any]) -> str:
    before, mapping = yaml.load(head, _HubLoader), yaml.compose(head, _HubLoader)
    assert mapping
    starts = [key.start_mark.index for key, _ in mapping.value]
    outside_values = list(head)
    for token in yaml.scan(head, _HubLoader):
        span = slice(token.start_mark.index, token.end_mark.index)
        outside_values[span] = " " * (span.stop - span.start)
    parts = [head[: starts[0]]]
    for key, start, end in zip(before, starts, [*starts[1:], None], strict=False):
        if key in metadata and metadata[key] == before[key]:
            parts.append(head[start:end])
        else:
            parts += [dumped({key: metadata[key]})] if key in metadata else []
            parts += re.findall(r"#.*\n", "".join(outside_values[start:end]))
    return "".join([*parts, *(dumped({key: value}) for key, value in metadata.items() if key not in before)])

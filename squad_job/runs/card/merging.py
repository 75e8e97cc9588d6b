"""Updates a card without losing the user's edits, by a three-way merge whose base is the card's `Stamp`."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from typing import Any

from squad_job.runs.card.head import (
    INDEX,
    LIST_KEYS,
    Line,
    Stamp,
    dicts_in,
    dumped,
    hash_of,
    items_of,
    joined_card,
    lines_of,
    part_hashes,
    results_in,
    split_card,
)
from squad_job.runs.card.unstamped import stamp_for

_SCORE_HEADINGS = ("## Scores", "## Checks")
_NOTES = "### Notes on earlier scores"


@dataclass(frozen=True)
class _Card:
    metadata: dict[str, Any]
    lines: list[Line]
    stamp: Stamp

    @classmethod
    def read(cls, card: str) -> "_Card":
        metadata, text = split_card(card.replace("\r\n", "\n"))
        stamp, text = Stamp.taken_from(text)
        return cls(metadata, lines_of(text), stamp or stamp_for(metadata, text))


def stamped_card(metadata: dict[str, Any], text: str) -> str:
    return joined_card(metadata, Stamp.of(metadata, text).comment + text)


def merged_card(earlier: str, fresh: str, *, is_same_model: bool) -> str:
    """Returns the `fresh` card with the edits that the user made to the `earlier` one."""
    old, new = _Card.read(earlier), _Card.read(fresh)
    if not (fresh or old.stamp.lines or old.stamp.metadata):
        return earlier
    return _merged(earlier, old, replace(new, metadata=_merged_metadata(old, new.metadata)), is_same_model)


def with_score_sections(card: str, sections: str, index: dict[str, Any]) -> str:
    """Puts new score `sections` and a new model-index in a card, up to "## Training". The user's edits stay."""
    old, added = _Card.read(card), lines_of(f"\n{sections}")
    written, present = old.stamp.lines, {line.hash: line for line in old.lines}
    start = written.index(added[0].hash) if added[0].hash in written else len(written)
    end = written.index(last, start) if (last := hash_of("## Training")) in written[start:] else len(written)
    kept = [present.get(each, Line("", 1, each)) for each in written]
    lines = [*kept[:start], *added, *kept[end:]]
    index = index if old.metadata else {}
    stamp = Stamp([line.hash for line in lines], old.stamp.metadata, Stamp.of(index, "").scores)
    return _merged(card, old, _Card(old.metadata | {INDEX: index.get(INDEX)}, lines, stamp), is_same_model=True)


def _merged(earlier: str, old: _Card, new: _Card, is_same_model: bool) -> str:
    """Merges the text and the model-index. The rest of the `new` metadata is final."""
    index, outdated = _merged_index(old, new, is_same_model)
    metadata = {key: value for key, value in (new.metadata | {INDEX: index}).items() if key != INDEX or index}
    notes = lines_of(textwrap.indent(dumped(outdated), "    ")) if outdated else []
    lines = _move_outdated_notes(_merged_lines(old, new.lines), notes, is_same_model)
    text = "".join("\n" * line.gap + f"{line.text}\n" for line in lines)
    return joined_card(metadata, new.stamp.comment + text if new.stamp.lines else text, earlier.replace("\r\n", "\n"))


def _merged_metadata(old: _Card, new: dict[str, Any]) -> dict[str, Any]:
    """Merges all but the model-index. A value that the user set wins, and one that the user removed stays out."""
    merged = {}
    for key in old.metadata | new:
        before, now = (items_of(key, each[key]) if key in each else [] for each in (old.metadata, new))
        users = [item for item in before if hash_of(key, item) not in old.stamp.metadata]
        ours = [item for item in now if item in before or hash_of(key, item) not in old.stamp.metadata]
        items = [item for item in before if item in users or item in ours] + [i for i in ours if i not in before]
        if key == INDEX:
            merged[key] = new.get(key)
        elif items == before and key in old.metadata:
            merged[key] = old.metadata[key]
        elif items:
            merged[key] = items if key in LIST_KEYS else items[0]
    return merged


def _merged_index(old: _Card, new: _Card, is_same_model: bool) -> tuple[Any, list[dict[str, Any]]]:
    """Returns the model-index with our new results and the user's own, and apart, the user's that are now outdated."""
    written, before = set(old.stamp.scores), results_in(old.metadata)
    ours = results_in(new.metadata)
    has_changed = not ours or any(hash_of(result) not in written for result in ours)
    outdated = [
        result
        for result in before
        if hash_of(result) not in written
        if not is_same_model or (has_changed and not written.isdisjoint(part_hashes(result)))
    ]
    if not (has_changed or outdated):
        return old.metadata.get(INDEX), []
    fresh = dicts_in(new.metadata.get(INDEX))
    first, *others = [
        model
        | {"results": [r for r in dicts_in(model.get("results")) if hash_of(r) not in written and r not in outdated]}
        for model in dicts_in(old.metadata.get(INDEX)) or fresh or [{}]
    ]
    first["results"] = [*ours, *(result for result in first["results"] if result not in ours)]
    if fresh and hash_of(first.get("name")) in written:
        first["name"] = fresh[0]["name"]
    return [model for model in (first, *others) if model["results"]], outdated


def _merged_lines(old: _Card, new: list[Line]) -> list[Line]:
    """Applies the diff from the job's earlier lines (hashed in `old.stamp`) to `new` onto the user's edited card."""
    place_of = _line_numbers_now(old.stamp.lines, [line.hash for line in old.lines])
    ours = set(place_of.values())
    # Slot n + 1 holds the old text's line n, and then the new lines that go after it. Slot 0 is the top of the text.
    slots = [[], *([replace(line, is_users=number not in ours)] for number, line in enumerate(old.lines))]
    slot = slots[0 if place_of else -1]
    has_paragraph = True  # A row is not put back into a table that the user has deleted.
    changes = SequenceMatcher(None, old.stamp.lines, [line.hash for line in new], autojunk=False).get_opcodes()
    for change, start, end, new_start, new_end in changes:
        if change == "equal":
            for number, line in zip(range(start, end), new[new_start:new_end], strict=True):
                has_paragraph = number in place_of or (has_paragraph and not line.gap)
                if number in place_of:
                    slot = slots[place_of[number] + 1]
                    users_gap = 0 if place_of[number] - 1 in ours else slot[0].gap
                    slot[0] = replace(line, gap=max(line.gap, users_gap))
            continue
        replaced = [slots[place_of[number] + 1] for number in range(start, end) if number in place_of]
        for each in replaced:
            each[0] = replace(each[0], is_dropped=True)
        if replaced:
            slot, has_paragraph = replaced[0], True
        for line in new[new_start:new_end]:
            if has_paragraph := bool(line.text and (has_paragraph or line.gap)):
                slot.append(replace(line, is_new=True))
    return [placed for slot in slots for placed in slot]


def _line_numbers_now(written: list[str], hashes: list[str]) -> dict[int, int]:
    """Maps the number of each line that we wrote to its number now, unless the user has changed or deleted it."""
    blocks = SequenceMatcher(None, written, hashes, autojunk=False).get_matching_blocks()
    places = {start + step: now + step for start, now, size in blocks for step in range(size)}
    taken = set(places.values())
    moved = {each: number for number, each in enumerate(hashes) if number not in taken}
    return places | {
        number: moved.pop(each) for number, each in enumerate(written) if number not in places and each in moved
    }


def _move_outdated_notes(placed: list[Line], notes: list[Line], is_same_model: bool) -> list[Line]:
    """Moves what the user wrote among the scores under a heading of its own, if the scores have changed."""
    headings = list(_headings(placed))
    start = next((number for number in headings if placed[number].text in _SCORE_HEADINGS), len(placed))
    end = next((number for number in headings if number > start and not placed[number].is_new), len(placed))
    section, after = placed[start:end], placed[end:]
    if not is_same_model or any(each.is_new or each.is_dropped for each in section):
        moved = _without_dropped([replace(each, is_dropped=not each.is_users) for each in section[1:]])
        notes = [*_as_paragraph(moved), *_as_paragraph(notes)]
        section = [*section[:1], *(each for each in section[1:] if not each.is_users)]
    if notes:
        after = after[1:] if after and after[0].text == _NOTES else after
        section += [*lines_of(f"\n{_NOTES}"), *_as_paragraph(notes)]
    return _without_dropped([*placed[:start], *section, *after])


def _headings(placed: list[Line]) -> Iterator[int]:
    is_in_code = False
    for number, each in enumerate(placed):
        is_in_code ^= each.text.startswith(("```", "~~~")) and not each.is_dropped
        if not is_in_code and each.text.startswith("#") and each.text.lstrip("#").startswith(" "):
            yield number


def _without_dropped(placed: list[Line]) -> list[Line]:
    """Leaves out the dropped lines, without joining the user's paragraph to the one before."""
    lines, gap = [], 0
    for each in placed:
        if not each.is_dropped:
            lines.append(replace(each, gap=max(each.gap, gap)) if each.is_users else each)
        gap = max(gap, each.gap) if each.is_dropped else 0
    return lines


def _as_paragraph(lines: list[Line]) -> list[Line]:
    return [replace(line, gap=1) for line in lines[:1]] + lines[1:]

"""Generates made-up notes in a harbour office's shorthand, which no published model knows, and questions on them.

A seeded generator writes and labels them. The held-out notes share no name and no number with the others.
"""

import random
from functools import partial
from typing import NamedTuple

from squad_job.data.examples import Example, Span

QUESTIONS = {
    "ex": "Where has the ship come from?",
    "nxt": "Where is the ship going?",
    "ETA": "When will the ship arrive?",
    "ETD": "When will the ship leave?",
    "disch": "What will the ship unload?",
    "ld": "What will the ship take on?",
    "LOA": "How long is the ship?",
    "dft": "How deep does the ship lie?",
}
_FACTS_A_NOTE, _QUESTIONS_A_NOTE = 6, 4


class Words(NamedTuple):
    ships: str
    ports: str
    cargoes: str
    last_digits: str


FOR_TRAINING = Words(
    "Marigold Heron Petrel Juniper Osprey Bramble Comet Sapphire Thistle Falcon Aurora Willow",
    "Leith Bergen Dublin Bilbao Malmö Riga Hull Bremen Porto Cork Dover Antwerp Gdańsk Oslo Cardiff Calais",
    "gravel timber wheat salt coal cement steel sugar paper sand coffee slate oil wool copper rice",
    "02468",
)
HELD_OUT = Words(
    "Curlew Primrose Orion Amber Kestrel Hazel",
    "Aberdeen Lisbon Hamburg Belfast Nantes Stockholm Plymouth Rotterdam",
    "barley granite glass tea iron cotton chalk fish",
    "13579",
)


def make_examples(words: Words, notes: int) -> list[Example]:
    draw, examples = random.Random(words.ships), list[Example]()
    for _ in range(notes):
        context, answers = _write_note(words, draw)
        for code in draw.sample(list(QUESTIONS), _QUESTIONS_A_NOTE):
            answer = (answers[code],) if code in answers else ()
            examples.append(Example(str(len(examples) + 1), QUESTIONS[code], context, answer))
    return examples


def _write_note(words: Words, draw: random.Random) -> tuple[str, dict[str, Span]]:
    """Returns a note and its answers. The facts come in any order, and the note ends by amending one of them."""
    ports, cargoes = (draw.sample(each.split(), 4) for each in (words.ports, words.cargoes))
    digit = partial(draw.choice, words.last_digits)
    times = [f"{hour}:{draw.randrange(6)}{digit()}" for hour in draw.sample(range(5, 23), 4)]
    values = dict.fromkeys(["ex", "nxt"], ports) | dict.fromkeys(["disch", "ld"], cargoes)
    values |= dict.fromkeys(["ETA", "ETD"], times)
    values["LOA"] = [f"{tens}{digit()} m" for tens in draw.sample(range(4, 14), 2)]
    values["dft"] = [f"{metres}.{digit()} m" for metres in draw.sample(range(3, 10), 2)]
    codes = draw.sample(list(QUESTIONS), _FACTS_A_NOTE)
    leads = [": ", *[", "] * (_FACTS_A_NOTE - 1), ". Amend "]
    note, answers = f"MV {draw.choice(words.ships.split())}", {}
    for lead, code in zip(leads, [*codes, draw.choice(codes)], strict=True):
        note += f"{lead}{code} "
        answers[code] = Span(value := values[code].pop(), len(note))
        note += value
    return f"{note}.", answers

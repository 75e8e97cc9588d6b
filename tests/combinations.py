"""Reads the tables of docs/combinations.md."""

import re

from tests.harness import ROOT

TYPES = {"XLM-R": "xlm-roberta", "GPT-2": "gpt2"}


def read_table(heading):
    """Returns the columns, and the cells by row and column."""
    page = re.sub(r"`|\[|\]\(.*?\)", "", (ROOT / "docs/combinations.md").read_text())
    lines = page.split(f"## {heading}\n")[1].split("\n## ")[0].splitlines()
    (_, *columns), *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line[:2] == "| ")
    return columns, {(row, column): cell for row, *cells in rows for column, cell in zip(columns, cells, strict=True)}


def model_types(row):
    return [TYPES.get(name, name.lower()) for name in row.split(", ")]


def by_model_type(back_end):
    """Tells for each type of model whether it is said to run on this back end."""
    cells = read_table("Back ends")[1].items()
    return {kind: cell == "Yes" for (row, column), cell in cells if column == back_end for kind in model_types(row)}

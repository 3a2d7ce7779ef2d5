"""The texts whose input matrices are measured."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from qiattn.errors import InputError
from qiattn.files import read_text

_MAX_BYTES = 32 << 20
_LETTERS = "ABCD"
_COLUMNS = ("question", *_LETTERS, "answer")
_MOST_TITLE_ROWS = 3


class Texts(NamedTuple):
    """Questions, each one whole prompt, and prose, to be cut into windows of many lengths."""

    questions: list[str]
    prose: str


def read_texts(paths: Sequence[Path]) -> Texts:
    """A .csv or .tsv is MMLU, and so are those in a folder. Any other file is prose."""
    questions, prose = [], []
    for path in paths:
        files = sorted(filter(_is_table, path.iterdir())) if path.is_dir() else [path]
        if not files:
            raise InputError(f"{path} has no CSV files")
        for file in files:
            text = read_text(file, _MAX_BYTES)
            if _is_table(file):
                questions += _questions(text, file)
            else:
                prose.append(text)
    return Texts(questions, "\n".join(prose))


def _is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv")


def _questions(text: str, path: Path) -> list[str]:
    try:
        readings = [_rows(text, separator) for separator in ",;\t"]
    except csv.Error as error:
        raise InputError(f"{path}: {error}") from error
    rows = max(readings, key=lambda rows: sum(map(_is_question, rows)))
    # A title and a row of headings may come first.
    for _ in range(_MOST_TITLE_ROWS):
        if rows[1:] and (
            len(rows[0]) == 1 or rows[0][0].lower() in ("question", "prompt", "input")
        ):
            del rows[0]
    if bad := next((row for row in rows if not _is_question(row)), None if rows else [""]):
        raise InputError(
            f"{path}: the row that begins {bad[0][:40]!r} has {len(bad)} columns, ending in "
            f"{bad[-1][:20]!r}. MMLU's are {', '.join(_COLUMNS)}, the last a letter from A to D"
        )
    return [
        "\n".join([question, *map("{}. {}".format, _LETTERS, choices), "Answer:"])
        for question, *choices, _ in rows
    ]


def _rows(text: str, separator: str) -> list[list[str]]:
    """Without empty rows, or the empty cells that a spreadsheet adds at the end of each."""
    rows = [
        [cell.strip() for cell in row] for row in csv.reader(io.StringIO(text), delimiter=separator)
    ]
    for row in rows:
        while row and not row[-1]:
            row.pop()
    return [row for row in rows if row]


def _is_question(row: list[str]) -> bool:
    return len(row) == len(_COLUMNS) and row[-1].upper() in tuple(_LETTERS)

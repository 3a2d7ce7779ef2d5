"""The times and the counts in a trace's cells, however they were written."""

import math
import re
from collections.abc import Sequence
from datetime import UTC, datetime

from qiattn.errors import InputError

_NAMED = {
    "nanoseconds": (1e-9, "ns nanos nsec"),
    "microseconds": (1e-6, "us micros usec"),
    "milliseconds": (1e-3, "ms millis msec"),
    "seconds": (1.0, "s sec secs"),
    "minutes": (60.0, "min mins"),
    "hours": (3600.0, "h"),
    "days": (86_400.0, "d"),
}
#: Each spelling of a unit, with its name and its seconds.
UNITS = {
    spelling: (name, size)
    for name, (size, short) in _NAMED.items()
    for spelling in (name, *short.split())
}
# Times since 1970 are this many seconds, in the years 2001 to 2096.
_EPOCH_S = 1e9, 4e9
# A spreadsheet counts days since 1900. These are the years 1995 to 2064.
_SERIAL_DAYS = 35_000, 60_000
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,' \u00a0\u202f]\d{3})+")
_SPACES = re.compile(r"(?<=\d)[' \u00a0\u202f](?=\d{3})")


def count(cell: str, line: int) -> int | None:
    """A number of tokens, or None for an empty cell."""
    if cell.isdecimal() or not cell:
        return int(cell[:20]) if cell else None
    digits = re.sub(r"\D", "", cell) if _GROUPED.fullmatch(cell) else re.sub(r"[.,]0+$", "", cell)
    if not digits.isdecimal():
        raise InputError(f"line {line}: {cell!r} is not a count of tokens")
    return int(digits[:20])


def seconds(
    cells: Sequence[str], lines: Sequence[int], unit: str | None, usual: str, separator: str
) -> tuple[list[float], str | None]:
    """A column of times, from its earliest. Also gives its unit, if that had to be assumed.

    Args:
        unit: the one that the heading names, if any.
        usual: the one to assume, unless the numbers show another.
        separator: between the file's cells, or empty for JSON.
    """
    if ":" in cells[0]:
        moments = list(map(_moment, cells, lines))
        earliest = min(moments)
        return [(each - earliest).total_seconds() for each in moments], None
    mark = _decimal_mark(cells, lines, separator)
    numbers = [_number(cell, line, mark) for cell, line in zip(cells, lines, strict=True)]
    least = min(numbers)
    shown = next((u for u in ("s", "ms", "us", "ns") if _is_since_1970(least, u)), None)
    may_be_dates = _SERIAL_DAYS[0] < least <= max(numbers) < _SERIAL_DAYS[1]
    if not unit and may_be_dates and any(each % 1 for each in numbers):
        raise InputError(
            f"{cells[0]!r} could be seconds, or a spreadsheet's date: head the column time_s "
            "or time_days"
        )
    name, size = UNITS[unit or shown or usual]
    # A clock that began at boot is smaller than one that began in 1970, and never larger.
    if shown and UNITS[shown][1] < size:
        raise InputError(
            f"the times are headed as {name}, but {cells[0]!r} looks like "
            f"{UNITS[shown][0]} since 1970"
        )
    return [(each - least) * size for each in numbers], None if unit else name


def _is_since_1970(number: float, unit: str) -> bool:
    return _EPOCH_S[0] < number * UNITS[unit][1] < _EPOCH_S[1]


def _moment(cell: str, line: int) -> datetime:
    try:
        moment = datetime.fromisoformat(cell)
    except ValueError:
        raise _not_a_time(cell, line) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC)


def _decimal_mark(cells: Sequence[str], lines: Sequence[int], separator: str) -> str:
    """One for the whole column. The other mark then groups thousands."""
    if not separator:
        return "."
    shown, doubtful, bare = set(), [], False
    for cell, line in zip(cells, lines, strict=True):
        marks = re.findall("[.,]", cell)
        if not marks:
            bare = True
        elif len(marks) == 1 and _GROUPED.fullmatch(cell):
            doubtful.append((line, cell, marks[0]))
        elif len(marks) > 1 and len(set(marks)) == 1:
            shown.add("." if marks[0] == "," else ",")
        else:
            shown.add(marks[-1])
    if len(shown) > 1:
        raise InputError("some times have a decimal point, and others a decimal comma")
    if shown:
        return shown.pop()
    native = "," if separator == ";" else "."
    for line, cell, mark in doubtful:
        # Whatever writes 500, and not 500.000, would not write a fraction as 1.200.
        if mark != native or (bare and cell.endswith("0")):
            raise InputError(
                f"line {line}: the {mark!r} in {cell!r} could mark decimals or thousands"
            )
    return native


def _number(cell: str, line: int, mark: str) -> float:
    plain = _SPACES.sub("", cell).replace("." if mark == "," else ",", "").replace(mark, ".")
    try:
        # Whole numbers stay exact: a float cannot hold the nanoseconds since 1970.
        number = int(plain) if plain.isdecimal() and len(plain) < 30 else float(plain)
    except ValueError:
        raise _not_a_time(cell, line) from None
    if not math.isfinite(number):
        raise _not_a_time(cell, line)
    return number


def _not_a_time(cell: str, line: int) -> InputError:
    return InputError(
        f"line {line}: {cell!r} is not a time: give all as numbers, or all in ISO 8601"
    )

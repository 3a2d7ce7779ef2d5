"""Reading a user's CSV trace of requests."""

import csv
import io
import math
import re
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

from qiattn.errors import InputError
from qiattn.files import read_text

MAX_REQUESTS = 1_000_000
_MAX_FILE_BYTES = 128 << 20
_HEADING_LINES = 50
# Headings, without their case and punctuation. The time's has its unit in seconds.
_TIMES = {"time": 1.0, "times": 1.0, "arrivals": 1.0, "timestamp": 1.0, "timems": 1e-3}
_SIZES = {
    "prompttokens": "prompt_tokens",
    "contexttokens": "prompt_tokens",
    "newtokens": "new_tokens",
    "generatedtokens": "new_tokens",
}
_GROUPED = re.compile(r"[1-9]\d{0,2}([., ']\d{3})+")


class Request(NamedTuple):
    """When a request comes, and its sizes if they are not the workload's."""

    arrival_s: float
    prompt_tokens: int | None = None
    new_tokens: int | None = None


def read_trace(path: Path) -> list[Request]:
    """The requests in order of time, from 0. Empty lines, and any title, are skipped."""
    lines = io.StringIO(read_text(path, _MAX_FILE_BYTES)).readlines()
    first, separator, headings = _find_headings(lines, path)
    roles = [_SIZES.get(name, "time" if name in _TIMES else None) for name in headings]
    columns = {role: column for column, role in enumerate(roles) if role}
    if twice := [role for role in columns if roles.count(role) > 1]:
        raise InputError(f"{path} has two columns for {twice[0]}: keep one")
    time_column = columns.pop("time")
    unit_s = _TIMES[headings[time_column]]

    requests: list[Request] = []
    reader = csv.reader(lines[first + 1 :], delimiter=separator)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row] + [""] * len(headings)
            if not any(cells):
                continue
            if any(cells[len(headings) :]):
                raise ValueError(f"it has more cells than headings, when split at {separator!r}")
            if len(requests) == MAX_REQUESTS:
                raise ValueError(f"a trace may have {MAX_REQUESTS:,} requests")
            sizes = {role: _count(cells[column]) for role, column in columns.items()}
            requests.append(Request(_seconds(cells[time_column], unit_s, separator), **sizes))
    except (ValueError, csv.Error) as error:
        raise InputError(f"{path}, line {first + 1 + reader.line_num}: {error}") from error
    if not requests:
        raise InputError(f"{path} has no requests under its headings")
    requests.sort(key=lambda request: request.arrival_s)
    return [each._replace(arrival_s=each.arrival_s - requests[0].arrival_s) for each in requests]


def _find_headings(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    """The first line that names the time, and the separator that gives it the most columns."""
    for number, line in enumerate(lines[:_HEADING_LINES]):
        readings = [
            (separator, [re.sub("[^a-z]", "", cell.lower()) for cell in cells])
            for separator in ",;\t"
            for cells in csv.reader([line[: csv.field_size_limit()]], delimiter=separator)
        ]
        if named := [each for each in readings if _TIMES.keys() & set(each[1])]:
            return number, *max(named, key=lambda each: len(each[1]))
    raise InputError(f"{path} has no column headed time_s, time_ms or timestamp")


def _seconds(cell: str, unit_s: float, separator: str) -> float:
    if ":" in cell:
        moment = datetime.fromisoformat(cell)
        return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()
    if separator != ";" and "," in cell and _GROUPED.fullmatch(cell):
        raise ValueError(f"the comma in {cell!r} could mark decimals or thousands")
    try:
        seconds = float(cell.replace(",", ".")) * unit_s
    except ValueError:
        seconds = math.nan
    if not math.isfinite(seconds):
        raise ValueError(f"{cell!r} is not a time: give a number, or an ISO 8601 date and time")
    return seconds


def _count(cell: str) -> int | None:
    if not cell:
        return None
    digits = re.sub(r"\D", "", cell) if _GROUPED.fullmatch(cell) else re.sub(r"[.,]0+$", "", cell)
    if not digits.isdecimal() or not int(digits):
        raise ValueError(f"{cell!r} is not a count of tokens")
    return int(digits)

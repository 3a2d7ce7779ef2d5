"""Reading a trace of requests, from CSV or JSON Lines, as it was published or saved."""

import csv
import json
import re
from collections.abc import Iterator
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from qiattn.errors import InputError
from qiattn.files import reading_text
from qiattn.testbed import trace_cells
from qiattn.testbed.workloads import Workload

MAX_REQUESTS = 1_000_000
_HEADING_LINES, _LONGEST_LINE = 50, 1 << 24
_UNIT = f"(?:in)?(?P<unit>{'|'.join(trace_cells.UNITS)})?"
_COUNT = "(?:tokens?|tokencount|length|len)"
# Headings, without their case and punctuation. An earlier pattern wins over a later one.
_HEADINGS = {
    "time": (
        f"(?:time|timestamp|arrival){_UNIT}",
        f"(?:arrivaltime|arrivedat|starttime|requesttime|createdat|datetime|date|ts){_UNIT}",
    ),
    "prompt_tokens": (
        "(?:prompt|context)tokens",
        f"(?:num|n)?(?:prompt|request|input|prefill){_COUNT}|isl",
        f"(?:num|n)?context{_COUNT}",
    ),
    "new_tokens": (
        "(?:new|generated)tokens",
        f"(?:num|n)?(?:new|generated|response|output|completion|decode){_COUNT}|osl",
    ),
}
_SIZES = ("prompt_tokens", "new_tokens")
_MOONCAKE = {"time": "timestamp", "prompt_tokens": "inputlength", "new_tokens": "outputlength"}


class Request(NamedTuple):
    """When a request comes, and its sizes if they are not the workload's."""

    arrival_s: float
    prompt_tokens: int | None = None
    new_tokens: int | None = None

    def sized(self, workload: Workload) -> Workload:
        """The workload, with this request's own sizes if it has any."""
        own = {name: size for name, size in zip(_SIZES, self[1:], strict=True) if size}
        return attrs.evolve(workload, **own) if own else workload


@attrs.frozen
class Trace:
    """Requests in order of time, from 0.

    Attributes:
        left_out: failed requests, which have no tokens.
        assumed_unit: of the times, if they are numbers whose heading names none.
    """

    requests: list[Request]
    left_out: int
    assumed_unit: str | None

    @property
    def has_sizes(self) -> bool:
        """Whether any request has a size of its own."""
        return any(any(request[1:]) for request in self.requests)

    def details(self) -> dict[str, Any]:
        """What a reader of the results must be told."""
        without = {name: sum(not getattr(r, name) for r in self.requests) for name in _SIZES}
        return {"left_out": self.left_out, "assumed_unit": self.assumed_unit, "without": without}


class _Table(NamedTuple):
    """Each role's heading, and for each row its line's number and its cells by role."""

    headings: dict[str, str]
    separator: str
    rows: Iterator[tuple[int, dict[str, str]]]


def read_trace(path: Path, count: int | None = None) -> Trace:
    """The first ``count`` requests, or all. The rest is read only if those are not in order."""
    with reading_text(path) as file:
        try:
            table = _table(iter(lambda: file.readline(_LONGEST_LINE), ""))
            return _trace(table, count)
        except (InputError, csv.Error) as error:
            raise InputError(f"{path}: {error}") from error


def _trace(table: _Table, count: int | None) -> Trace:
    lines: list[int] = []
    cells: list[str] = []
    sizes, failed = [], 0
    unit = _match("time", table.headings["time"])[1]["unit"]
    usual = "ms" if table.headings == _MOONCAKE else "s"

    def times() -> tuple[list[float], str | None]:
        return trace_cells.seconds(cells, lines, unit, usual, table.separator)

    for line, row in table.rows:
        own = [trace_cells.count(row.get(name, ""), line) for name in _SIZES]
        if 0 in own:
            failed += 1
            continue
        if len(cells) == MAX_REQUESTS:
            raise InputError(
                f"it has over {MAX_REQUESTS:,} requests: put them in order of time, and take the "
                "first ones with --requests"
            )
        lines.append(line)
        cells.append(row["time"])
        sizes.append(own)
        if len(cells) == count and all(a <= b for a, b in pairwise(times()[0])):
            break
    if not cells:
        raise InputError(
            "it has no requests" + (f", but for {failed} that failed" if failed else "")
        )
    seconds, assumed = times()
    order = sorted(range(len(cells)), key=seconds.__getitem__)[:count]
    return Trace([Request(seconds[each], *sizes[each]) for each in order], failed, assumed)


def _table(lines: Iterator[str]) -> _Table:
    """From the first line that names the time. A title before it is skipped."""
    for number, line in enumerate(islice(lines, _HEADING_LINES), 1):
        if line.lstrip().startswith("{"):
            return _json_lines(chain([line], lines), number)
        readings = [
            (separator, cells)
            for separator in ",;\t"
            for cells in csv.reader([line[: csv.field_size_limit()]], delimiter=separator)
            if any(_match("time", _plain(cell))[1] for cell in cells)
        ]
        if readings:
            return _csv(lines, number, *max(readings, key=lambda each: len(each[1])))
    raise InputError("it has no column headed time_s, time_ms or timestamp")


def _csv(lines: Iterator[str], heading_line: int, separator: str, names: list[str]) -> _Table:
    columns, reader = _columns(names), csv.reader(lines, delimiter=separator)

    def rows() -> Iterator[tuple[int, dict[str, str]]]:
        for row in reader:
            line, cells = heading_line + reader.line_num, [cell.strip() for cell in row]
            if any(cells[len(names) :]):
                raise InputError(
                    f"line {line}: it has more cells than headings, when split at {separator!r}"
                )
            if any(cells):
                yield line, {role: "".join(cells[at : at + 1]) for role, at in columns.items()}

    return _Table({role: _plain(names[at]) for role, at in columns.items()}, separator, rows())


def _json_lines(lines: Iterator[str], first_line: int) -> _Table:
    def records() -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in enumerate(lines, first_line):
            try:
                if line.strip():
                    yield number, dict(json.loads(line).items())
            except (AttributeError, ValueError, RecursionError) as error:
                raise InputError(f"line {number}: it is not one JSON object") from error

    every = records()
    first = list(islice(every, _HEADING_LINES))
    names = list(dict.fromkeys(name for _, record in first for name in record))
    keys = {role: names[at] for role, at in _columns(names).items()}
    rows = (
        (number, {role: _text(record.get(key)) for role, key in keys.items()})
        for number, record in chain(first, every)
    )
    return _Table({role: _plain(key) for role, key in keys.items()}, "", rows)


def _text(value: object) -> str:
    return "" if value is None else str(value)


def _columns(names: list[str]) -> dict[str, int]:
    columns = {}
    for role, patterns in _HEADINGS.items():
        ranks = [_match(role, _plain(name))[0] for name in names]
        if (best := min(ranks, default=len(patterns))) < len(patterns):
            if ranks.count(best) > 1:
                raise InputError(f"it has two columns for {role}: keep one")
            columns[role] = ranks.index(best)
    if "time" not in columns:
        raise InputError("it has no column headed time_s, time_ms or timestamp")
    return columns


def _match(role: str, heading: str) -> tuple[int, Any]:
    """The number of the first pattern that fits, and its match."""
    patterns = _HEADINGS[role]
    fitting = ((rank, re.fullmatch(each, heading)) for rank, each in enumerate(patterns))
    return next(((rank, match) for rank, match in fitting if match), (len(patterns), None))


def _plain(heading: str) -> str:
    # Case folding also makes the micro sign a Greek mu.
    return re.sub("[^a-z]", "", heading.casefold().replace("\N{GREEK SMALL LETTER MU}", "u"))

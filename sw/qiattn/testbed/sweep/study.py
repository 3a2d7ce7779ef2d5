"""A study: grids of points, and what to measure at each."""

import itertools
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs
import tomllib

from qiattn.config import Config
from qiattn.errors import InputError
from qiattn.files import read_text
from qiattn.search import Search
from qiattn.testbed.arrivals import Arrivals
from qiattn.testbed.workloads import PRESETS, Workload, plain_key, plain_keys

MEASUREMENTS = ("quality", "latency", "mass", "needle")
DIFFICULTIES = ("easy", "medium", "hard")
MAX_POINTS = 10_000
_MAX_FILE_BYTES = 1 << 20
_SETTINGS = attrs.asdict(Config())

#: Each axis and its default. ``case`` is only a label.
DEFAULTS: dict[str, Any] = {
    "case": "",
    **_SETTINGS,
    "search": False,
    "level": Search().level,
    "context": 128,
    "scored_tokens": 4096,
    "scored_tail": 0,
    "requests": 40,
    "new_tokens": 8,
    "batch": 1,
    "busy": 0,
    "limit_ms": float(PRESETS["dialogue"].limit_ms),
    "load": 0.5,
    "rate": 0.0,
    "burst": 1.0,
    "peak": 0.35,
    "retrieval": False,
    "difficulty": "easy",
    "questions": 1,
}
_SEARCH = ("search", "level")
_TIMING = ("requests", "busy", "limit_ms", "load", "rate", "burst")
_AXES_OF = {
    "quality": (*_SEARCH, "scored_tokens", "scored_tail"),
    "latency": (*_SEARCH, *_TIMING, "new_tokens", "batch"),
    "mass": ("peak",),
    "needle": (*_SEARCH, *_TIMING, "retrieval", "difficulty", "questions"),
}
_RANGES = {
    "context": (2, 1 << 20),
    "scored_tokens": (4, 1 << 30),
    "requests": (2, 1_000_000),
    "busy": (0, 4),
    "questions": (1, 32),
    "peak": (1e-6, 1 - 1e-6),
}
_KINDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}

#: A value on each axis that the study's measurements use.
Point = dict[str, Any]


@attrs.frozen
class Study:
    """The points are every combination within each grid, one grid after another."""

    name: str
    measure: list[str]
    grids: list[dict[str, list[Any]]]

    @classmethod
    def of(cls, name: str, measure: Any, grids: Iterable[Mapping[str, Any]]) -> "Study":
        """Check a study as a user wrote it. A single value stands for a list of one."""
        measure = [str(each).strip().lower() for each in _listed(measure)]
        if not measure or not set(measure) <= set(MEASUREMENTS):
            raise InputError(f"measure must list some of {', '.join(MEASUREMENTS)}, not {measure}")
        if {"latency", "needle"} <= set(measure):
            raise InputError("needle times its own requests: leave latency out of measure")
        axes = _axes(measure)
        checked = [
            {axis: _values(axis, values, axes) for axis, values in grid.items()} for grid in grids
        ]
        # As with --level, a grid that gives a level searches, unless it says otherwise.
        checked = [{"search": [True]} | grid if "level" in grid else grid for grid in checked]
        if (size := sum(math.prod(map(len, grid.values())) for grid in checked)) > MAX_POINTS:
            raise InputError(f"the grid has {size:,} points, and the limit is {MAX_POINTS:,}")
        study = cls(name, [each for each in MEASUREMENTS if each in measure], checked)
        for point in study.points():
            _check(point)
        return study

    @property
    def timed(self) -> bool:
        """Whether points would disturb each other by sharing cores."""
        return bool({"latency", "needle"} & set(self.measure))

    @property
    def needs_model(self) -> bool:
        """All but the marked mass need one."""
        return self.measure != ["mass"]

    def points(self) -> list[Point]:
        """Each point once, always in the same order."""
        defaults = {axis: DEFAULTS[axis] for axis in _axes(self.measure)}
        points = (
            _without_unused_level(defaults | dict(zip(grid, values, strict=True)))
            for grid in self.grids
            for values in itertools.product(*grid.values())
        )
        return list({tuple(point.values()): point for point in points}.values())

    def varied(self) -> list[str]:
        """The axes on which points differ."""
        points = self.points()
        return [axis for axis in points[0] if len({point[axis] for point in points}) > 1]

    def changed(self, assignments: Iterable[str]) -> "Study":
        """With each ``AXIS=A,B,...`` in place of that axis in every grid."""
        changes = {}
        for assignment in assignments:
            axis, equals, values = assignment.partition("=")
            if not equals:
                raise InputError(f"--set takes AXIS=VALUE,VALUE,..., not {assignment!r}")
            changes[plain_key(axis)] = [_parsed(each.strip()) for each in values.split(",")]
        return Study.of(self.name, self.measure, [grid | changes for grid in self.grids])


def read_study(path: Path) -> Study:
    """A TOML file of ``measure`` and axes. Each ``[[grid]]`` adds its own axes to those."""
    text = read_text(path, _MAX_FILE_BYTES)
    try:
        shared = plain_keys(tomllib.loads(text))
        measure, grids = shared.pop("measure", []), _listed(shared.pop("grid", {}))
        if not grids or not all(isinstance(grid, dict) for grid in grids):
            raise InputError("grid must be a table, [grid], or several, [[grid]]")
        # With its suffix, the name cannot be taken for a ready-made study's.
        return Study.of(f"{path.stem}.toml", measure, [shared | plain_keys(grid) for grid in grids])
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error


def config_of(point: Point) -> Config:
    """The operator's settings."""
    return Config(**{name: point[name] for name in _SETTINGS})


def search_of(point: Point) -> Search | None:
    """The search, if the point has one."""
    return Search(point["level"]) if point.get("search") else None


def workload_of(point: Point) -> Workload:
    """The timed request. Its limit applies to the time per token."""
    sizes = {name: point[name] for name in ("new_tokens", "batch", "limit_ms") if name in point}
    return attrs.evolve(PRESETS["dialogue"], prompt_tokens=point["context"], **sizes)


def arrivals_of(point: Point) -> Arrivals:
    """A rate of 0 leaves the pace to ``load``."""
    return Arrivals(per_s=point["rate"] or None, load=point["load"], burst=point["burst"])


def _without_unused_level(point: Point) -> Point:
    """Points that do not search are one point, whatever levels they were crossed with."""
    return point | {"level": DEFAULTS["level"]} if point.get("search") is False else point


def _axes(measure: list[str]) -> list[str]:
    used = {"case", "context", *_SETTINGS}.union(*(_AXES_OF[each] for each in measure))
    return [axis for axis in DEFAULTS if axis in used]


def _values(axis: str, given: Any, axes: list[str]) -> list[Any]:
    if axis not in axes:
        raise InputError(f"{axis} is not one of these measurements' axes: {', '.join(axes)}")
    kind, values = type(DEFAULTS[axis]), _listed(given)
    if not values:
        raise InputError(f"{axis} has no values")
    for value in values:
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise InputError(f"{axis} must be {_KINDS[kind]}, not {value!r}")
    return [plain_key(each) if kind is str and axis != "case" else kind(each) for each in values]


def _check(point: Point) -> None:
    for axis, (low, high) in _RANGES.items():
        if not low <= point.get(axis, low) <= high:
            raise InputError(f"{axis} must be from {low:,} to {high:,}, not {point[axis]}")
    if (difficulty := point.get("difficulty", "easy")) not in DIFFICULTIES:
        raise InputError(f"difficulty must be one of {', '.join(DIFFICULTIES)}, not {difficulty!r}")
    if not 0 <= (tail := point.get("scored_tail", 0)) < point["context"]:
        raise InputError(f"scored_tail must be from 0 to {point['context'] - 1:,}, not {tail}")
    config_of(point)
    search_of(point)
    if "requests" in point:
        workload_of(point)
        arrivals_of(point)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | range) else [value]


def _parsed(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text.lower()}")["value"]
    except ValueError:
        return text

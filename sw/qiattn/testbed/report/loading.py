"""Finding runs, and reading from each what a report needs. One bad run spoils no other."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, get_args

import attrs
import numpy as np
import pandas as pd

from qiattn.errors import InputError
from qiattn.runs.sections import PRESENTERS, Section, sections_of
from qiattn.runs.store import Basis, Kind, Run, folder_of, holds_run
from qiattn.testbed import terminal
from qiattn.testbed.summary import PARTS, VARIANTS, Summary, summarise
from qiattn.testbed.workloads import Workload

MAX_RUNS = 100
#: The label on every figure.
BASES = {
    "measured": "measured",
    "simulator": "simulator's wall time",
    "projected": "projected",
    "computed": "computed",
}
NAMES = {"softmax": "softmax", "qiattn": "QI-Attn"}
_HOST_BACKENDS = ("torch", "model")


class Tile(NamedTuple):
    """One tile on a projection's timeline. A refused one never started."""

    stream: str
    on_time: bool
    submitted_s: float
    started_s: float | None
    finished_s: float


class Record(NamedTuple):
    """The monitor's counts for one stream of tiles."""

    done: int
    missed: int
    refused: int
    warnings: int
    last_warned_s: float | None

    @property
    def violations(self) -> float:
        """The share that was late or refused."""
        return (self.missed + self.refused) / max(self.done + self.refused, 1)


@attrs.frozen(kw_only=True)
class Board:
    """What a projection found besides its samples."""

    timeline: list[Tile]
    monitor: dict[str, Record]
    processor_share: float = attrs.field(converter=float)
    megabytes_per_token: float = attrs.field(converter=float)
    break_even_mb_s: float | None = attrs.field(converter=attrs.converters.optional(float))
    break_even_host_logits_per_s: float | None = attrs.field(
        converter=attrs.converters.optional(float)
    )
    host_logits_per_s: float = attrs.field(converter=float)
    policy: str

    @classmethod
    def of(cls, run: Run, way: str) -> "Board":
        """From a complete projection."""
        deployment = run.settings["deployment"]
        stored = deployment | (run.details if way == "qiattn" else run.details[way])
        if "host" in deployment:
            stored["host_logits_per_s"] = deployment["host"]["logits_per_s"]
        fields = {name: stored[name] for name in attrs.fields_dict(cls)}
        fields["timeline"] = [_checked(Tile, tile) for tile in stored["timeline"]]
        fields["monitor"] = {k: _checked(Record, v) for k, v in stored["monitor"].items()}
        return cls(**fields)


@attrs.frozen(kw_only=True, eq=False)
class Timed:
    """A bench, or one way of a projection.

    Attributes:
        way: which of the run's variants stands as ``"qiattn"`` in all that follows.
        samples: by variant, the arrivals and latencies of the requests that both finished.
        serving_s: by variant, a request's mean time in each of ``PARTS`` once it is begun. So
            its queue is the board's alone.
        waiting_s: by variant, the mean wait before that, behind earlier requests.
    """

    run: Run
    way: str
    host: str
    title: str
    model: str
    context: int
    workload: Workload
    offloaded: bool
    summary: Summary
    samples: dict[str, pd.DataFrame]
    serving_s: dict[str, dict[str, float]]
    waiting_s: dict[str, float]
    board: Board | None

    @classmethod
    def all_of(cls, run: Run) -> "list[Timed]":
        """Read the samples, and summarise each way."""
        samples = run.samples()
        if len(samples):
            names = ("arrival", "wait", "service", "latency", *PARTS)
            if not np.isfinite(samples[[f"{name}_s" for name in names]].to_numpy(float)).all():
                raise ValueError("a sample lacks one of its times")
            if not (samples[["service_s", "latency_s"]] > 0).all(axis=None):
                raise ValueError("a request took no time")
        return [cls._of(run, samples, way) for way in terminal.ways_of(run)]

    @classmethod
    def _of(cls, run: Run, samples: pd.DataFrame, way: str) -> "Timed":
        workload = Workload(**run.settings["workload"])
        summary = summarise(samples, workload.limit_ms, way)
        tables = {
            name: samples[samples["variant"] == stored].head(summary.requests)
            for name, stored in zip(VARIANTS, ("softmax", way), strict=True)
        }
        waiting_s = {name: float(table["wait_s"].mean()) for name, table in tables.items()}
        projected = run.kind == "projection"
        offloaded = way != "search" if projected else run.settings["backend"] not in _HOST_BACKENDS
        return cls(
            run=run,
            way=way,
            host=terminal.host_of(run),
            title=terminal.title(run, way),
            model=str(run.settings["model"]),
            context=int(
                run.settings["deployment"]["context"] if projected else workload.prompt_tokens
            ),
            workload=workload,
            offloaded=offloaded,
            summary=summary,
            samples={name: table[["arrival_s", "latency_s"]] for name, table in tables.items()},
            serving_s={
                name: each.parts_s | {"queue": max(each.parts_s["queue"] - waiting_s[name], 0)}
                for name, each in summary.variants.items()
            },
            waiting_s=waiting_s,
            board=Board.of(run, way) if projected and offloaded and run.complete else None,
        )

    @property
    def searches(self) -> bool:
        """Whether QI-Attn decoded by the search."""
        return self.way != "qiattn" or bool(self.run.setting("search"))

    @property
    def simulated(self) -> bool:
        """Whether QI-Attn's times are a simulator's own, and so evidence of nothing."""
        return self.run.basis == "simulator"

    @property
    def bottleneck(self) -> str | None:
        """QI-Attn's largest part. Waiting for earlier requests follows from it, so is not one."""
        parts_s = self.serving_s["qiattn"]
        return None if self.simulated else max(PARTS, key=parts_s.__getitem__)


class Findings(NamedTuple):
    """A study of any kind, and its sections. One that runs no model is computed."""

    run: Run
    sections: list[Section]
    basis: str

    @classmethod
    def of(cls, run: Run) -> "Findings":
        """From as many points as it finished."""
        is_computed = run.kind == "sweep" and not run.settings["model"]
        return cls(run, sections_of(run), "computed" if is_computed else run.basis)


class LeftOut(NamedTuple):
    """A run that could not be used."""

    folder: Path
    reason: str


def find_runs(places: Iterable[Path]) -> list[Path]:
    """The run folders that are named, or lie directly in one that is. Each comes once."""
    found: dict[Path, Path] = {}
    for place in places:
        if not place.exists():
            raise InputError(f"{place} does not exist")
        folder = folder_of(place)
        folders = [folder] if holds_run(folder) else sorted(filter(holds_run, folder.glob("*")))
        if not folders:
            raise InputError(f"{place} holds no run: make one with qiattn bench, project or sweep")
        found |= {each.resolve(): each for each in folders}
    if len(found) > MAX_RUNS:
        raise InputError(f"{len(found)} runs are too many for a page: the limit is {MAX_RUNS}")
    return list(found.values())


def load(folder: Path) -> Sequence[Timed | Findings | LeftOut]:
    """What one run holds, or why it cannot be used."""
    try:
        with _damage_named():
            run = Run.load(folder)
            if run.basis not in get_args(Basis) or run.kind not in get_args(Kind):
                raise ValueError(f"its kind and basis are {run.kind!r} and {run.basis!r}")
            return [Findings.of(run)] if run.kind in PRESENTERS else Timed.all_of(run)
    except InputError as error:
        return [LeftOut(folder, str(error))]


@contextmanager
def _damage_named() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"the run is damaged: it lacks {error}") from error
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"the run is damaged: {error}") from error


def _checked(kind: Any, stored: dict[str, Any]) -> Any:
    """A tile or a record, whose fields are of the types that it declares."""
    for name, expected in kind.__annotations__.items():
        if not isinstance(stored[name], expected) and type(stored[name]) is not int:
            raise ValueError(f"{name} is {stored[name]!r}")
    return kind(*(stored[name] for name in kind._fields))

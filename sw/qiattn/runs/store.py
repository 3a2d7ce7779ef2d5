"""The stored form of a run: a folder with ``run.json`` and ``samples.jsonl``.

``pandas.read_json(folder / "samples.jsonl", lines=True)`` reads the samples. Each is on disk as
soon as it is added, so an interrupted run keeps what it has.
"""

import json
import secrets
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import attrs
import pandas as pd

from qiattn.diagnostics.machine import describe_host
from qiattn.errors import InputError
from qiattn.files import check_writable, read_text, write_text
from qiattn.placement import DEFAULT_PLACEMENT

FORMAT, VERSION = "qiattn-run", 1
DESCRIPTION, SAMPLES = "run.json", "samples.jsonl"
_MAX_BYTES, _PART_BYTES = 1 << 30, 1 << 21
# Settings that the first release did not store, and the values that its runs had.
_ADDED_SETTINGS = attrs.asdict(DEFAULT_PLACEMENT)

Kind = Literal["bench", "projection", "sweep", "qvit", "norms"]
#: How the times came about. "simulator" marks the wall time of one, which is not hardware's.
Basis = Literal["measured", "simulator", "projected"]


@attrs.define(kw_only=True)
class Run:
    """One stored run.

    Attributes:
        settings: all that was asked for.
        details: what was found that belongs to no one sample.
        complete: False while it runs, and if it was interrupted.
    """

    folder: Path
    kind: Kind
    basis: Basis
    settings: dict[str, Any]
    machine: dict[str, Any] = attrs.field(factory=describe_host)
    started: str = attrs.field(factory=lambda: time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()))
    details: dict[str, Any] = attrs.field(factory=dict)
    complete: bool = False
    made_folder: bool = attrs.field(default=False, init=False, eq=False)

    @classmethod
    def create(cls, folder: Path, kind: Kind, basis: Basis, settings: dict[str, Any]) -> "Run":
        """Begin a run. An earlier one is never replaced."""
        check_unused(folder)
        run = cls(folder=folder, kind=kind, basis=basis, settings=settings)
        run.made_folder = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        (folder / SAMPLES).touch(exist_ok=False)  # of two that begin together, only one can
        run.save()
        return run

    @classmethod
    def load(cls, folder: Path) -> "Run":
        """Open a run, by its folder or by either of its files."""
        folder = folder_of(folder)
        text = read_text(folder / DESCRIPTION, _MAX_BYTES)
        try:
            stored = json.loads(text)
            if (found := (stored.pop("format"), stored.pop("version"))) != (FORMAT, VERSION):
                raise ValueError(f"it is {found[0]} {found[1]}, and this reads {FORMAT} {VERSION}")
            return cls(folder=folder, **stored)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{folder} is not a usable run: {error}") from error

    def setting(self, name: str) -> Any:
        """One of ``settings``, or what a run from before that setting had, or else None."""
        return self.settings.get(name, _ADDED_SETTINGS.get(name))

    def save(self) -> None:
        """Write ``run.json`` again."""
        stored = {"format": FORMAT, "version": VERSION} | attrs.asdict(self)
        del stored["folder"], stored["made_folder"]
        write_text(self.folder / DESCRIPTION, json.dumps(stored, indent=1) + "\n")

    def add(self, samples: Iterable[Mapping[str, Any]]) -> None:
        """Append samples that belong together, in one write."""
        lines = "".join(json.dumps(sample) + "\n" for sample in samples)
        with (self.folder / SAMPLES).open("a", encoding="utf-8") as file:
            file.write(lines)

    def finish(self) -> None:
        """Mark the run as complete."""
        self.complete = True
        self.save()

    def discard_if_empty(self) -> bool:
        """Remove a run that has no result, so that its place can be used again."""
        own = [self.folder / SAMPLES, self.folder / DESCRIPTION]
        if holds_samples(self.folder) or set(self.folder.iterdir()) != set(own):
            return False
        for path in own:
            path.unlink()
        if self.made_folder:
            self.folder.rmdir()
        return True

    def samples(self) -> pd.DataFrame:
        """Every sample. A last line that a power cut tore is left out."""
        path, parts = self.folder / SAMPLES, []
        if path.is_file() and path.stat().st_size > _MAX_BYTES:
            raise InputError(f"{path} is too large: the limit is {_MAX_BYTES >> 20} MiB")
        try:
            with path.open(encoding="utf-8-sig") as file:
                # A part at a time, because dictionaries take ten times a table's memory.
                while lines := file.readlines(_PART_BYTES):
                    whole = ",".join(line for line in lines if line[-1] == "\n" and line.strip())
                    parts += [pd.DataFrame(json.loads(f"[{whole}]"))] if whole else []
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
        except ValueError as error:
            raise InputError(f"{path} is damaged: {error}") from error
        return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()


def folder_of(place: Path) -> Path:
    """A run may be named by either of its files."""
    return place.parent if place.name in (DESCRIPTION, SAMPLES) else place


def holds_run(folder: Path) -> bool:
    """Whether it has one, or a part of one."""
    return (folder / DESCRIPTION).exists() or (folder / SAMPLES).exists()


def holds_samples(folder: Path) -> bool:
    """Whether anything has finished there."""
    return (folder / SAMPLES).is_file() and (folder / SAMPLES).stat().st_size > 0


def check_unused(folder: Path) -> None:
    """Refuse a folder that holds a run."""
    if holds_run(folder):
        raise InputError(f"{folder} holds a run already: choose another --output")


def new_folder(kind: str) -> Path:
    """Where a run goes unless a place is named. Runs that begin together get different ones."""
    return Path("runs", f"{kind}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}")


def unused_folder(named: Path | None, kind: str) -> Path:
    """The folder for a new run, refused now if need be, before any long work."""
    folder = named or new_folder(kind)
    check_unused(folder)
    check_writable(folder / SAMPLES)
    return folder

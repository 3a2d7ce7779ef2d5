"""A sweep's folder: held by one process, and resumed only by the same study."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout

from qiattn.errors import InputError
from qiattn.files import check_writable
from qiattn.runs.store import DESCRIPTION, SAMPLES, Run, check_unused, holds_run
from qiattn.testbed.sweep.study import Study


@contextmanager
def held(folder: Path) -> Iterator[None]:
    """Keep other sweeps out. The system lets go of the lock however this process ends."""
    check_writable(folder / SAMPLES)
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout as error:
        raise InputError(f"another sweep is running in {folder}") from error
    with lock:
        try:
            yield
        finally:
            if not holds_run(folder):
                (folder / ".lock").unlink(missing_ok=True)
                with suppress(OSError):  # something else may have been put there
                    if is_new:
                        folder.rmdir()


def earlier_run(folder: Path, settings: dict[str, Any]) -> Run | None:
    """The run to go on with, if there is one, ready to be added to."""
    if not (folder / DESCRIPTION).exists():
        check_unused(folder)
        return None
    run = Run.load(folder)
    if run.kind != "sweep":
        raise InputError(f"{folder} holds a {run.kind}, not a sweep: choose another --output")
    for name, value in settings.items():
        if run.setting(name) != value:
            raise InputError(
                f"{folder} holds a sweep that differs in its {name}: "
                "repeat its command to resume it, or choose another --output"
            )
    samples = folder / SAMPLES
    samples.touch()
    # The next sample would be joined to a torn last line.
    os.truncate(samples, samples.read_bytes().rfind(b"\n") + 1)
    return run


def stored_points(run: Run, study: Study) -> pd.DataFrame:
    """The finished points in order. One that was stored before an axis existed has its default."""
    samples, points = run.samples(), study.points()
    if samples.empty:
        return samples
    samples = samples.sort_values("point", ignore_index=True)
    return samples.assign(**pd.DataFrame(points).reindex(samples["point"]).to_dict("list"))

"""Handing points to workers, and storing each as it finishes."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

from qiattn.errors import DeviceError, InputError, QiattnError, first_line
from qiattn.progress import notice, progress
from qiattn.runs.store import Run
from qiattn.testbed.sweep.folder import earlier_run, held
from qiattn.testbed.sweep.job import Job, measure, prepare
from qiattn.testbed.sweep.study import Study
from qiattn.testbed.sweep.workers import Worker

_POLL_S = 0.5
#: What to call a task in an error, and how to make its call for a given worker.
_Task = tuple[str, Callable[[Worker], Callable[[], Any]]]


def run_sweep(
    study: Study,
    job: Job,
    settings: dict[str, Any],
    folder: Path,
    opened_workers: AbstractContextManager[list[Worker]],
) -> Run:
    """Measure the points that the folder lacks."""
    points, varied = study.points(), study.varied()

    def task(number: int) -> _Task:
        axes = ", ".join(f"{axis} {points[number][axis]}" for axis in varied)
        name = f"point {number}" + (f" ({axes})" if axes else "")
        return name, lambda worker: partial(measure, job, points[number], worker.sharing)

    with held(folder):
        run = earlier_run(folder, settings)
        done = set(run.samples().get("point", ())) if run else set()
        missing = [number for number in range(len(points)) if number not in done]
        if missing or not run:
            with opened_workers as workers:
                if study.timed and job.placement.is_gpu:
                    _check_gpus_unshared(workers, job.placement.device)
                check: _Task = ("preparing", lambda _: partial(prepare, job, points))
                with notice("Starting the workers"):
                    [(_, (simulated, machine))] = _finished([check], workers[:1], job.timeout_s)
                if not run:
                    basis: Any = "simulator" if simulated else "measured"
                    run = Run.create(folder, "sweep", basis, settings)
                run.machine, run.complete = run.machine if done else machine, False
                run.save()
                results = _finished(list(map(task, missing)), workers, job.timeout_s)
                with progress(total=len(points), initial=len(done)) as bar:
                    for index, found in results:
                        run.add([{"point": missing[index]} | points[missing[index]] | found])
                        bar.update()
        run.finish()
    return run


def _check_gpus_unshared(workers: list[Worker], device: str) -> None:
    """Processes take turns on a GPU, so a point's times would include other points' work."""
    if (sharing := max(worker.sharing for worker in workers)) > 1:
        raise InputError(
            f"{sharing} workers on one machine would share {device}, and spoil each other's "
            "times: leave out --workers"
        )


def _finished(
    tasks: list[_Task], workers: list[Worker], timeout_s: float
) -> Iterator[tuple[int, Any]]:
    """Each task's index and result. After a failure, those under way finish and no more begin."""
    waiting, idle, failures = deque(range(len(tasks))), list(workers), list[QiattnError]()
    running: dict[Future[Any], tuple[int, Worker, float]] = {}
    while running or (waiting and not failures):
        while waiting and idle and not failures:
            index, worker = waiting.popleft(), idle.pop()
            running[_submit(worker, tasks[index])] = index, worker, time.monotonic() + timeout_s
        wait(running, _POLL_S, FIRST_COMPLETED)
        for future, (index, worker, deadline) in list(running.items()):
            name = tasks[index][0]
            if future.done():
                if failure := _failure(name, future):
                    failures.append(failure)
                else:
                    idle.append(worker)
                    yield index, future.result()
            elif time.monotonic() > deadline:
                failures.append(DeviceError(f"{name} took over {timeout_s:g} s: raise --timeout"))
            elif not worker.is_alive():
                failures.append(_died(name))
            else:
                continue
            del running[future]
    if failures:
        raise failures[0]


def _submit(worker: Worker, task: _Task) -> Future[Any]:
    try:
        return worker.executor.submit(task[1](worker))
    except Exception as error:  # a dead pool's and a closed client's share no narrower class
        failed: Future[Any] = Future()
        failed.set_exception(BrokenExecutor(error))
        return failed


def _failure(name: str, future: Future[Any]) -> QiattnError | None:
    if future.cancelled() or isinstance(error := future.exception(), BrokenExecutor):
        return _died(name)
    if error is None:
        return None
    reason = first_line(error)
    if isinstance(error, QiattnError):
        return QiattnError(f"{name}: {reason}")
    return QiattnError(f"{name} failed with {type(error).__name__}: {reason}")


def _died(name: str) -> DeviceError:
    return DeviceError(f"{name}: its worker died or was cut off. Is it short of memory?")

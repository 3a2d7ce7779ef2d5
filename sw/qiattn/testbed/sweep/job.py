"""What a worker does. Only this side imports torch, and only for a study that has a model."""

import os
import threading
from typing import Any

import attrs
from dask.system import CPU_COUNT

from qiattn.backends import opened_backend
from qiattn.diagnostics.machine import describe_host
from qiattn.placement import Placement
from qiattn.testbed.sweep.mass import measure_mass
from qiattn.testbed.sweep.study import Point

# A point switches its worker's one model, and an abandoned sweep's last may still be running.
_ONE_AT_A_TIME = threading.Lock()


@attrs.frozen(kw_only=True)
class Job:
    """All that the points share. A study of marked mass alone has no model."""

    measure: list[str]
    model: str | None
    placement: Placement
    backend: str
    text: str
    timeout_s: float


def prepare(job: Job, points: list[Point]) -> tuple[bool, dict[str, Any]]:
    """Check that the study can run. Gives whether the backend is simulated, and the machine."""
    with opened_backend(job.backend) as backend:
        if job.model:
            from qiattn.testbed.sweep import language

            language.check_fits(language.load_model(job.model, job.placement), job.text, points)
        return bool(backend and backend.simulated), describe_host()


def measure(job: Job, point: Point, sharing: int) -> dict[str, Any]:
    """One point's results. ``sharing`` is how many points run at once on this machine."""
    if not _ONE_AT_A_TIME.acquire(timeout=job.timeout_s):
        raise TimeoutError("the worker is still busy with another sweep")
    try:
        return {"sharing": sharing, "worker": os.getpid()} | _results(job, point, sharing)
    finally:
        _ONE_AT_A_TIME.release()


def _results(job: Job, point: Point, sharing: int) -> dict[str, Any]:
    with opened_backend(job.backend) as backend:
        results = measure_mass(point, backend) if "mass" in job.measure else {}
        if not job.model:
            return results
        import torch

        from qiattn.testbed.sweep import language, needle
        from qiattn.torch.devices import gpu_name

        if sharing > 1:
            torch.set_num_threads(max(1, CPU_COUNT // sharing))
        loaded = language.load_model(job.model, job.placement)
        if "quality" in job.measure:
            results |= language.measure_quality(loaded, job.text, point, backend)
        with language.busy_host(point.get("busy", 0)):
            if "latency" in job.measure:
                results |= language.measure_latency(loaded, job.text, point, backend)
            if "needle" in job.measure:
                results |= needle.measure_needle(loaded, point, backend)
        # The GPU is recorded with each point, because a cluster's workers may have different ones.
        gpu = gpu_name(loaded.model.device)
        return results | {"threads": torch.get_num_threads()} | ({"gpu": gpu} if gpu else {})

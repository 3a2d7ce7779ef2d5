"""A deployment's decode tiles on the board, through the firmware's own scheduler."""

from typing import Any

import numpy as np

from qiattn.engine.layout import BLOCK
from qiattn.rtos.ring import Answer
from qiattn.testbed.arrivals import bursts
from qiattn.testbed.deployment import Deployment
from qiattn.testbed.traffic import MIX, Schedule, play
from qiattn_sim.rtos.system import System

# Between a token's tiles: over two slices, so that each meets the scheduler afresh.
_TILE_GAP_S = 1.5e-3
_TIMELINE_S = 0.1
_PREFILL = MIX[-1]
# A tile's time is nearly linear in the context, so it is found at only so many.
_CONTEXTS_TIMED = 12
# The formula reads no cache, so this only has to be large enough for any tile's header.
_ARENA_BYTES, _CACHE_BYTES = 256 << 20, (1 << 30) - BLOCK


def alone_s(deployment: Deployment, way: str, contexts: np.ndarray) -> np.ndarray:
    """A decode tile's seconds on an idle board, at each of these rising contexts."""
    timed = np.unique(np.geomspace(contexts[0], contexts[-1], _CONTEXTS_TIMED).round().astype(int))
    system, once = _system(deployment, way), Schedule(np.zeros(1), np.zeros(1, int))
    seconds = [play(system, [deployment.tile(way, each)], once)[0] for each in timed.tolist()]
    return np.asarray(np.interp(contexts, timed, seconds))


def delays_s(
    deployment: Deployment, way: str, count: int, limit_s: float, seed: int
) -> tuple[np.ndarray, dict[str, Any]]:
    """How long other users hold up each of a row of tiles, and what the monitor recorded."""
    tile = deployment.tile(way, deployment.context)._replace(deadline_s=limit_s)
    idle_s = float(alone_s(deployment, way, np.array([deployment.context]))[0])
    times = [np.arange(count) * (idle_s + _TILE_GAP_S)]
    span_s = count * (idle_s + _TILE_GAP_S)
    if per_s := deployment.shared_load * 1e6 * deployment.clock_mhz(way) / _PREFILL.cycles:
        others = bursts(np.random.default_rng(seed), int(2 * per_s * span_s) + 9, per_s, size=4)
        times.append((others - others[0])[others - others[0] < span_s])
    schedule, system, streams = Schedule.merged(times), _system(deployment, way), (tile, _PREFILL)
    names = {stream.tile_class: stream.name for stream in streams[: len(times)]}
    timeline = []

    def note(answer: Answer) -> None:
        if answer.submitted_s < _TIMELINE_S:
            started_s = answer.started_s if answer.reply is not None else None
            timeline.append(
                {"stream": names[answer.tile_class], "on_time": answer.on_time}
                | {"submitted_s": answer.submitted_s, "started_s": started_s}
                | {"finished_s": answer.finished_s}
            )

    latencies = play(system, streams, schedule, note)[schedule.streams == 0]
    monitor = {}
    for tile_class, name in names.items():
        report = system.ring.report(tile_class)
        counts = {key: getattr(report, key) for key in ("done", "missed", "refused", "warnings")}
        monitor[name] = counts | {"last_warned_s": report.warned_s if report.warnings else None}
    # A refused tile would have taken longer than its whole request may.
    latencies[np.isinf(latencies)] = limit_s if deployment.shared_load else idle_s
    details = {"timeline": timeline, "monitor": monitor, "scheduled_s": system.now_s}
    details["processor_share"] = system.processor_s / system.now_s
    return np.maximum(latencies - idle_s, 0), details


def _system(deployment: Deployment, way: str) -> System:
    return System(
        policy=deployment.policy,
        rtl=False,
        clock_mhz=deployment.clock_mhz(way),
        region_bytes=_ARENA_BYTES + _CACHE_BYTES,
        cache_bytes=_CACHE_BYTES,
    )

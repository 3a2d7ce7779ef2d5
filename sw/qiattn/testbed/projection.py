"""Projecting decode steps onto a board, through the firmware's scheduler and the core's formula.

A request is one token. The host works on one at a time, and waits for the board at each layer.
One tile for each request goes through the scheduler, among any other users' prefills. A request's
layers take the times of that many tiles in a row, so that a busy spell delays them together.
"""

from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from qiattn.board.design import CLOCK_MHZ
from qiattn.errors import InputError
from qiattn.rtos.layout import Policy
from qiattn.rtos.ring import GEOMETRY, Answer
from qiattn.testbed.arrivals import Arrivals, bursts
from qiattn.testbed.assumptions import (
    BYTES_PER_LOGIT,
    DDR_MB_S,
    HOST_GB_S,
    PACKING_LOGITS_PER_S,
    Link,
    Shape,
)
from qiattn.testbed.samples import Sampler, Served
from qiattn.testbed.summary import VARIANTS
from qiattn.testbed.traffic import MIX, Schedule, Stream, play
from qiattn.testbed.workloads import Workload
from qiattn_sim.rtos.system import System

REQUESTS = 10_000
# More tiles than this tell no more, so longer runs draw on the same ones.
_MOST_TILES = 10_000
# Between a token's tiles: over two slices, so that each meets the scheduler afresh.
_TILE_GAP_S = 1.5e-3
_TIMELINE_S = 0.1
_PREFILL = MIX[-1]


@attrs.frozen(kw_only=True)
class Deployment:
    """A model on a host, with its attention on a board.

    Attributes:
        host_ms: for a token with softmax. By default, estimated from the shape.
        host_logits_per_s: the speed of the host's own softmax, which offloading saves.
        shared_load: the share of the core that other users' 16K prefills take.
    """

    shape: Shape
    context: int
    link: Link
    host_ms: float | None = None
    host_logits_per_s: float = 1e9 * HOST_GB_S / BYTES_PER_LOGIT
    ddr_mb_s: float = DDR_MB_S
    shared_load: float = 0.0
    policy: Policy = Policy.PRIORITY

    def __attrs_post_init__(self) -> None:
        if not 1 <= self.context <= GEOMETRY.max_row:
            raise InputError(f"the context must be 1 to {GEOMETRY.max_row}, not {self.context}")
        if not self.host_s > self.host_softmax_s:
            raise InputError(
                f"the host's softmax alone takes {1e3 * self.host_softmax_s:.3g} ms of a token's "
                f"{1e3 * self.host_s:.3g}: give a larger --host-ms"
            )

    @property
    def layer_logits(self) -> int:
        """In one layer's tile."""
        return self.shape.heads * self.context

    @property
    def host_s(self) -> float:
        """For a token with softmax."""
        return self.host_ms / 1e3 if self.host_ms else self.shape.host_s(self.context)

    @property
    def host_softmax_s(self) -> float:
        """The part of that which offloading saves."""
        return self.shape.layers * self.layer_logits / self.host_logits_per_s

    @property
    def clock_mhz(self) -> float:
        """The rate at which the core gets beats: the memory's, if that is the lower."""
        return min(CLOCK_MHZ, self.ddr_mb_s / (BYTES_PER_LOGIT * GEOMETRY.lanes))


@attrs.frozen(kw_only=True)
class Projection:
    """Each request's two samples, made as they are asked for, and what belongs to none of them."""

    requests: int
    samples: Iterator[dict[str, Any]]
    details: dict[str, Any]


def project(
    deployment: Deployment, workload: Workload, arrivals: Arrivals, count: int | None = None
) -> Projection:
    """Softmax on the host, beside QI-Attn on the board, for the same arrivals."""
    d, layers = deployment, deployment.shape.layers
    workload = attrs.evolve(workload, prompt_tokens=d.context, new_tokens=1, batch=1)
    tile = Stream("decode", (d.context,) * d.shape.heads, 0, workload.limit_ms / 1e3)
    alone_s = _alone_s(d, tile)
    core_s, link_s = layers * alone_s, layers * d.link.seconds(d.layer_logits)
    packing_s = layers * d.layer_logits / PACKING_LOGITS_PER_S
    if d.link.is_whole_call:
        packing_s, link_s = 0, max(link_s - core_s, 0)
    offloaded_s = d.host_s - d.host_softmax_s + packing_s + link_s + core_s

    requests = arrivals.requests(count, REQUESTS, max(d.host_s, offloaded_s))
    tiles_s, details = _schedule(d, tile, min(len(requests), _MOST_TILES), alone_s, arrivals.seed)
    running = np.cumsum(np.resize(tiles_s, len(tiles_s) + layers))
    starts = np.resize(
        np.random.default_rng(arrivals.seed).permutation(len(tiles_s)), len(requests)
    )
    delays_s = np.maximum(running[starts + layers] - running[starts] - layers * alone_s, 0)

    def samples() -> Iterator[dict[str, Any]]:
        host, board = map(Sampler, VARIANTS)
        for request, delay_s in zip(requests, delays_s.tolist(), strict=True):
            yield host.sample(request.arrival_s, workload, Served(d.host_s, []))
            service = Served(offloaded_s + delay_s, [], packing_s, link_s, delay_s, core_s)
            yield board.sample(request.arrival_s, workload, service)

    spare_s = d.host_softmax_s - packing_s - core_s - layers * d.link.round_trip_s
    megabytes = BYTES_PER_LOGIT * layers * d.layer_logits / 1e6
    details |= {
        "megabytes_per_token": megabytes,
        # None where the host is done before the board could be, however fast the link.
        "break_even_mb_s": megabytes / spare_s if spare_s > 0 else None,
        "break_even_host_logits_per_s": layers * d.layer_logits / (packing_s + link_s + core_s),
        "link_matches_core_mb_s": megabytes / core_s,
    }
    return Projection(requests=len(requests), samples=samples(), details=details)


def _system(deployment: Deployment) -> System:
    return System(policy=deployment.policy, rtl=False, clock_mhz=deployment.clock_mhz)


def _alone_s(deployment: Deployment, tile: Stream) -> float:
    once = Schedule(np.zeros(1), np.zeros(1, int))
    return float(play(_system(deployment), [tile._replace(deadline_s=None)], once)[0])


def _schedule(
    deployment: Deployment, tile: Stream, count: int, alone_s: float, seed: int
) -> tuple[np.ndarray, dict[str, Any]]:
    """Each decode tile's seconds on the board, and what the scheduler and its monitor did."""
    times = [np.arange(count) * (alone_s + _TILE_GAP_S)]
    span_s = count * (alone_s + _TILE_GAP_S)
    if per_s := deployment.shared_load * 1e6 * deployment.clock_mhz / _PREFILL.cycles:
        others = bursts(np.random.default_rng(seed), int(2 * per_s * span_s) + 9, per_s, size=4)
        times.append((others - others[0])[others - others[0] < span_s])
    schedule, system, streams = Schedule.merged(times), _system(deployment), (tile, _PREFILL)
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
    latencies[np.isinf(latencies)] = max(tile.deadline_s or 0, alone_s)
    details = {"timeline": timeline, "monitor": monitor, "scheduled_s": system.now_s}
    return latencies, details | {"processor_share": system.processor_s / system.now_s}

"""Checks the latency harness itself. Exits with 1 if a target is missed.

- The projection, against real requests in real time through tcp:// on a throttled loopback link.
  The client and the service are the real ones. The host's work and the core's are waits.
- How long a projection takes, and what measuring adds to a bench.
"""

import select
import socket
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection
from time import perf_counter, sleep
from typing import Any

import attrs
import click
import numpy as np
from service import start
from softmax import medians

import qiattn
from qiattn.backends import Backend
from qiattn.backends.tiled import Job, TiledBackend
from qiattn.diagnostics import speed
from qiattn.rtos.ring import GEOMETRY
from qiattn.service import protocol
from qiattn.service.address import DEFAULT_HOST, Address
from qiattn.service.server import Server
from qiattn.testbed.arrivals import Arrivals
from qiattn.testbed.bench import Bench
from qiattn.testbed.deployment import DDR_MB_S, Deployment
from qiattn.testbed.hosts import HOSTS
from qiattn.testbed.links import BYTES_PER_LOGIT, LINKS, Link
from qiattn.testbed.projection import project, sizes_of
from qiattn.testbed.shapes import SHAPES
from qiattn.testbed.trace import Request
from qiattn.testbed.workloads import PRESETS
from qiattn.torch.huggingface.language_model import LanguageModel

MOST_ERROR = 0.15
MOST_PROJECTION_S = 10
MOST_OVERHEAD = 0.01
_WORKLOAD = PRESETS["dialogue"]
# The context, and the link's MB/s.
_LINKS = ((1024, 62), (2048, 125))
_TIMEOUT_S = 60
_REQUESTS_BETWEEN_TIMINGS = 20


def _wait_until(moment: float) -> None:
    """A sleep overshoots, so the last of the wait is spent looking at the clock."""
    if (early := moment - perf_counter() - 200e-6) > 0:
        sleep(early)
    while perf_counter() < moment:
        pass


class _PacedBackend(TiledBackend):
    """Answers with zeros, after as long as the board's memory would take."""

    tile_logits = protocol.MAX_LOGITS

    def exchange(self, jobs: Iterable[Job]) -> Iterator[np.ndarray]:
        for job in jobs:
            _wait_until(perf_counter() + BYTES_PER_LOGIT * job.reply_words / DDR_MB_S / 1e6)
            yield np.zeros(job.reply_words, np.uint16)


def _serve(parent: Connection) -> None:
    with Server(port=0) as server:
        parent.send(server.address)
        server.run(_PacedBackend(GEOMETRY), "paced")


def _throttle(server: str, mb_s: float, parent: Connection) -> None:
    """Relays one connection, with both directions sharing the rate."""
    with socket.create_server((DEFAULT_HOST, 0)) as listener:
        parent.send(f"tcp://{DEFAULT_HOST}:{listener.getsockname()[1]}")
        ends = [listener.accept()[0], socket.create_connection(Address.parse(server), _TIMEOUT_S)]
    for end in ends:
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while ready := select.select(ends, [], [], _TIMEOUT_S)[0]:
        began = perf_counter()
        if not (chunk := ready[0].recv(1 << 18)):
            return
        _wait_until(began + len(chunk) / mb_s / 1e6)
        ends[ready[0] is ends[0]].sendall(chunk)


def _real_latencies(
    backend: Backend, deployment: Deployment, arrivals_s: list[float], meanwhile: Callable[[], None]
) -> list[float]:
    """``meanwhile`` is called now and then, with the requests' clock stopped."""
    shape, latencies = deployment.shape, []
    host_s = deployment.host.token_s(shape, deployment.context)
    logits = np.random.default_rng(0).normal(size=(shape.heads, deployment.context))
    logits, zero = logits.astype(np.float16), perf_counter()
    for number, arrival_s in enumerate(arrivals_s, 1):
        _wait_until(zero + arrival_s)
        for _ in range(shape.layers):
            _wait_until(perf_counter() + host_s / shape.layers)
            backend.run(logits)
        stopped = perf_counter()
        latencies.append(stopped - zero - arrival_s)
        if number % _REQUESTS_BETWEEN_TIMINGS == 0:
            meanwhile()
            zero += perf_counter() - stopped
    return latencies


def _projected(
    name: str, context: int, link: Link, count: int, per_s: float | None = None, **board: Any
) -> tuple[Deployment, list[dict[str, Any]]]:
    """The deployment, and the samples of offloading its decode steps to the core."""
    host = HOSTS["rtx-3080"]
    deployment = Deployment(shape=SHAPES[name], context=context, host=host, link=link, **board)
    workload = attrs.evolve(_WORKLOAD, prompt_tokens=context, new_tokens=1)
    sizes = sizes_of(workload, [Request(0)], is_one_step=True)
    found = project(deployment, workload, sizes, Arrivals(per_s=per_s), count)
    return deployment, [s for each in found.samples for s in each if s["variant"] == "qiattn"]


def _projection_error(context: int, mb_s: float, requests: int) -> float:
    heads = SHAPES["tinyllama"].heads
    timings = [{"rows": heads, "length": each, "paced_s": []} for each in (context, 2 * context)]
    with ExitStack() as stack:
        address = start(stack, partial(_throttle, start(stack, _serve), mb_s))
        backend = stack.enter_context(qiattn.open_backend(address))

        def time_link(timing: dict[str, Any] = timings[0]) -> None:
            """As qiattn doctor does: the relay delivers somewhat less than its nominal rate."""
            timing["paced_s"] += speed.time_as_a_model_calls(
                backend.run, heads, timing["length"], 0
            )

        def samples_at(per_s: float | None) -> tuple[Deployment, list[dict[str, Any]]]:
            link = Link.measured("throttled", timings, heads * context)
            return _projected("tinyllama", context, link, requests, per_s)

        for timing in timings:
            time_link(timing)
        per_s = 0.5 / np.mean([sample["service_s"] for sample in samples_at(None)[1]])
        deployment, samples = samples_at(per_s)
        # A shared machine's speed drifts, so the link is timed all through the run.
        arrivals_s = [sample["arrival_s"] for sample in samples]
        real = _real_latencies(backend, deployment, arrivals_s, time_link)
    projected = [sample["latency_s"] for sample in samples_at(per_s)[1]]
    ours, theirs = (1e3 * np.percentile(each, [50, 95]) for each in (projected, real))
    for name, one, other in zip(("p50", "p95"), ours, theirs, strict=True):
        click.echo(
            f"TinyLlama at {context}, {mb_s} MB/s: {name} projected {one:.1f} ms, "
            f"measured {other:.1f} ms ({one / other - 1:+.1%})"
        )
    return float(abs(ours / theirs - 1).max())


def _overhead(name: str) -> float:
    """Far below a run's noise, so it is found from the cost of each timed call."""
    loaded = LanguageModel(name)
    bench = Bench(loaded, qiattn.Config())
    bench.serve("qiattn", _WORKLOAD)
    token_s = min(bench.serve("qiattn", _WORKLOAD).between_tokens_s)
    bench._attention = lambda layer, call: None
    (call_s,) = medians([lambda: bench._timed_attention("", None)], 10_000, 9)
    share = (loaded.model.config.num_hidden_layers + 1) * call_s / token_s
    click.echo(f"Measuring adds {1e6 * call_s:.1f} us a layer: {share:.3%} of {name}'s token")
    return float(share)


@click.command(help=__doc__)
@click.option("--requests", default=200, show_default=True)
@click.option("--model", default="distilbert/distilgpt2", show_default=True)
def main(requests: int, model: str) -> None:
    error = max(_projection_error(*each, requests) for each in _LINKS)
    largest = partial(_projected, "llama-2-7b", 16_384, LINKS["ethernet"], 10_000, shared_load=0.9)
    (seconds,) = medians([largest], 1, 1)
    click.echo(
        f"10,000 requests of Llama-2-7B at 16K, 90% shared, are projected in {seconds:.1f} s"
    )
    overhead = _overhead(model)
    sys.exit(error > MOST_ERROR or seconds > MOST_PROJECTION_S or overhead > MOST_OVERHEAD)


if __name__ == "__main__":
    main()

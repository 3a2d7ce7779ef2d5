"""What ``qiattn serve`` adds to a tile over loopback, beside a bare socket echo.

The server is another process, over a backend that answers at once, so none of the time is a
backend's. Rounds of the three links take turns, so that a busy moment costs them all alike.
Exits with 1 if a target is missed.
"""

import multiprocessing
import socket
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from time import perf_counter, sleep
from typing import Any

import click
import numpy as np

from qiattn import tile
from qiattn.backends.tiled import Job, TiledBackend
from qiattn.config import Config
from qiattn.geometry import Geometry
from qiattn.latency import serial_cycles
from qiattn.service import keys, protocol
from qiattn.service.address import DEFAULT_HOST
from qiattn.service.client import TcpBackend
from qiattn.service.server import Server
from qiattn.settings import quantise

MOST_ADDED_US = 150
LEAST_MB_PER_S = 500

_GEOMETRY = Geometry(lanes=4)  # the board's
_SMALL = (12, 128)  # one layer's decode step: heads, keys
_LARGE = (255, 1024)  # as many rows as one request holds
_SMALL_CALLS = 300
_PAUSED_CALLS = 40
_PAUSE_S = 0.002  # as when a model runs the rest of a layer: long enough for the server to sleep
_LARGE_TILES = 100
_TIMEOUT_S = 30

#: Sends these tiles, and takes every reply.
Transfer = Callable[[list[Job]], None]


class InstantBackend(TiledBackend):
    """Answers with zeros of the right size."""

    tile_logits = protocol.MAX_LOGITS
    _zeros = np.zeros(tile_logits, np.uint16)

    def exchange(self, jobs: Iterable[Job]) -> Iterator[np.ndarray]:
        for job in jobs:
            yield self._zeros[: job.reply_words]


def _serve(key_file: Path | None, parent: Connection) -> None:
    with Server(port=0, key_file=key_file) as server:
        parent.send(server.address)
        server.run(InstantBackend(_GEOMETRY), "instant")


def _echo(parent: Connection) -> None:
    with socket.create_server((DEFAULT_HOST, 0)) as listener:
        parent.send(listener.getsockname())
        peer, _ = listener.accept()
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    buffer = memoryview(bytearray(protocol.MAX_BYTES))
    while size := peer.recv_into(buffer):
        peer.sendall(buffer[:size])


def start(stack: ExitStack, target: Callable[[Connection], None]) -> Any:
    """Run a server in another process until the stack closes, and return its address."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=target, args=(theirs,), daemon=True)
    process.start()
    stack.callback(process.terminate)
    if not ours.poll(_TIMEOUT_S):
        raise click.ClickException("a server did not start")
    return ours.recv()


def _bare_link(stack: ExitStack) -> Transfer:
    peer = stack.enter_context(socket.create_connection(start(stack, _echo), _TIMEOUT_S))
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    buffer = memoryview(bytearray(protocol.MAX_BYTES))

    def transfer(jobs: list[Job]) -> None:
        for job in jobs:
            peer.sendall(job.request.data)
            owed = job.request.nbytes
            while owed:
                if not (size := peer.recv_into(buffer, owed)):
                    raise click.ClickException("the echo hung up")
                owed -= size

    return transfer


def _service_link(stack: ExitStack, key_file: Path | None) -> Transfer:
    address = start(stack, partial(_serve, key_file))
    backend = stack.enter_context(TcpBackend(address, key_file=key_file))

    def transfer(jobs: list[Job]) -> None:
        for job, reply in zip(jobs, backend.exchange(jobs), strict=True):
            if len(reply) != job.reply_words:
                raise click.ClickException("a reply has the wrong size")

    return transfer


def _job(shape: tuple[int, int]) -> Job:
    rows = np.random.default_rng(0).normal(size=shape).astype(np.float16)
    lengths, settings = np.full(shape[0], shape[1]), quantise(Config())
    return Job(
        tile.pack(rows, lengths, settings, _GEOMETRY.lanes),
        tile.reply_words(lengths, _GEOMETRY.lanes),
        serial_cycles(lengths, settings.steps, _GEOMETRY),
    )


def _seconds(transfer: Transfer, jobs: list[Job], pause_s: float = 0.0) -> float:
    if pause_s:
        sleep(pause_s)
    began = perf_counter()
    transfer(jobs)
    return perf_counter() - began


def _spread(values: list[float]) -> str:
    return f"{median(values):,.0f} ({min(values):,.0f} to {max(values):,.0f})"


@click.command(help=__doc__)
@click.option("--rounds", type=click.IntRange(min=1), default=15, show_default=True)
def main(rounds: int) -> None:
    small, large = _job(_SMALL), _job(_LARGE)
    with ExitStack() as stack:
        key_file = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "key"
        keys.create(key_file)
        links = {
            "bare socket echo": _bare_link(stack),
            "service, no key": _service_link(stack, None),
            "service, with a key": _service_link(stack, key_file),
        }
        delays: dict[str, list[float]] = {name: [] for name in links}
        paused: dict[str, list[float]] = {name: [] for name in links}
        rates: dict[str, list[float]] = {name: [] for name in links}
        for _ in range(rounds):
            for name, transfer in links.items():
                calls = [_seconds(transfer, [small]) for _ in range(_SMALL_CALLS)]
                delays[name].append(1e6 * median(calls))
                calls = [_seconds(transfer, [small], _PAUSE_S) for _ in range(_PAUSED_CALLS)]
                paused[name].append(1e6 * median(calls))
                seconds = _seconds(transfer, [large] * _LARGE_TILES)
                rates[name].append(_LARGE_TILES * large.request.nbytes / seconds / 1e6)

    click.echo(f"Measured over loopback: the median of {rounds} rounds, and their range.\n")
    click.echo(
        f"| Link | Round trip of {small.request.nbytes:,} bytes, µs "
        f"| The same after a {1000 * _PAUSE_S:g} ms pause, µs "
        f"| Tiles of {large.request.nbytes:,} bytes, MB/s each way |\n|---|---|---|---|"
    )
    for name in links:
        cells = " | ".join(_spread(column[name]) for column in (delays, paused, rates))
        click.echo(f"| {name} | {cells} |")
    click.echo(
        f"\nTargets: at most {MOST_ADDED_US} µs with no pause, at least {LEAST_MB_PER_S} MB/s."
    )
    met = {
        name: (median(delays[name]) <= MOST_ADDED_US, median(rates[name]) >= LEAST_MB_PER_S)
        for name in list(links)[1:]
    }
    for name, results in met.items():
        delay, rate = ("met" if result else "MISSED" for result in results)
        click.echo(f"{name}: round trip {delay}, throughput {rate}")
    sys.exit(not all(all(results) for results in met.values()))


if __name__ == "__main__":
    main()

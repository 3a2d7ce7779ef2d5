"""Time and added peak memory of the public functions, on a small, a usual and a ten-times input.

Each is timed in a new process, after a call on the small input. Linux only. NAMES chooses some of
them. Exits with 1 if a cost grows faster than its input.
"""

import itertools
import multiprocessing
import re
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from timeit import Timer

import click
import numpy as np
import torch
from commands import MOST_GROWTH

import qiattn
import qiattn.torch
from qiattn import Config, qvit, tile
from qiattn.accuracy import distance
from qiattn.backends.cache import Cache
from qiattn.latency import tile_cycles
from qiattn.qvit import qasm
from qiattn.service.server import Server
from qiattn.settings import quantise
from qiattn.testbed.trace import read_trace
from qiattn_sim.rtos.system import System

Call = Callable[[], object]

_WIDTH = 700
_ROWS, _TOKENS = (3, 2000, 20_000), (70, 1500, 15_000)
# Growth counts from here. A smaller job lies in the processor's cache, and in pages used before.
_LEAST_S, _LEAST_MB = 0.005, 20


def _logits(rows: int, kind: type = np.float32) -> np.ndarray:
    return (3 * np.random.default_rng(0).standard_normal((rows, _WIDTH), np.float32)).astype(kind)


def _backend(name: str, rows: int) -> Call:
    return partial(qiattn.open_backend(name).run, _logits(rows))


def _server() -> str:
    server = Server(port=0)
    serve = partial(server.run, qiattn.open_backend("model"), "model")
    threading.Thread(target=serve, daemon=True).start()
    return server.address


def _cached(name: str, action: str, tokens: int) -> Call:
    """On a cache of 2 heads of width 80, each with 3 query heads."""
    backend, rng = (
        qiattn.open_backend(_server() if name == "tcp://" else name),
        np.random.default_rng(0),
    )
    keys, values = rng.standard_normal((2, 2, tokens, 80), np.float32)
    queries = np.repeat(2.5 * rng.standard_normal((2, 80), np.float32), 3, 0)

    def filled() -> Cache:
        cache = backend.open_cache(heads=2, width=80, capacity=tokens)
        cache.append(keys, values)
        cache.attend(queries)  # an upload may wait for the first step
        return cache

    if action == "fill":
        return lambda: filled().close()
    cache = filled()
    return cache.read if action == "read" else partial(cache.attend, queries)


def _trace(requests: int) -> Call:
    folder = tempfile.TemporaryDirectory()
    lines = (f"{number / 7:.4f},X,{number % 900 + 1},18\n" for number in range(requests))
    heading = "Timestamp,Model,Request tokens,Response tokens\n"
    Path(folder.name, "trace.csv").write_text(heading + "".join(lines))
    return lambda: read_trace(Path(folder.name, "trace.csv"))


def _step(tokens: int) -> Call:
    """A decode step of a small Llama with random weights, after a prompt of so many tokens."""
    from transformers import LlamaConfig, LlamaModel

    sizes = {"hidden_size": 320, "intermediate_size": 320, "num_attention_heads": 4}
    model = LlamaModel(LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=99)).eval()
    qiattn.torch.enable(model.requires_grad_(False), search=qiattn.Search())
    ids = torch.randint(99, (1, tokens))
    cache = model(ids).cache
    return partial(model, ids[:, :1], cache=cache)


def _distance(rows: int) -> Call:
    logits = _logits(rows, np.float16)
    return partial(distance, logits, qiattn.open_backend("model").run(logits), Config())


def _pack(rows: int) -> Callable[[], np.ndarray]:
    lengths = np.random.default_rng(0).integers(1, _WIDTH + 1, rows)
    return partial(tile.pack, _logits(rows, np.float16), lengths, quantise(Config()), 4)


def _unpack(rows: int) -> Call:
    lengths = np.random.default_rng(0).integers(1, _WIDTH + 1, rows)
    return partial(tile.unpack, np.zeros(tile.reply_words(lengths, 4), np.uint16), lengths, 4)


def _firmware(tiles: int) -> Call:
    system, request = System(rtl=False), _pack(32)()
    return lambda: [
        (system.ring.submit(request), system.run(system.now_s + 1)) for _ in range(tiles)
    ]


def _gradient(rows: int) -> Call:
    logits = torch.tensor(_logits(rows), requires_grad=True)
    return lambda: torch.autograd.grad(qiattn.torch.qi_softmax(logits), logits, logits)


def _attention(thousands: int) -> Call:
    each = torch.randn(1, 6, round((1000 * thousands) ** 0.5), 48)
    return partial(qiattn.torch.scaled_dot_product_attention, each, each, each, is_causal=True)


def _switch(layers: int) -> Call:
    from transformers import GPT2Config, GPT2Model

    model = GPT2Model(GPT2Config(n_layer=layers, n_embd=24))
    return lambda: (qiattn.torch.enable(model), qiattn.torch.disable(model))


def _plan(layers: int) -> Call:
    heads = tuple(Config(weight=head / 32) for head in range(32))
    plan = qiattn.Plan(model="m", fingerprint="0", layers={f"h.{n}": heads for n in range(layers)})
    folder = tempfile.TemporaryDirectory()
    return lambda: (plan.save(path := Path(folder.name, "plan.json")), qiattn.Plan.load(path))


def _wires(gates: int) -> int:
    return round((2 * gates) ** 0.5 + 0.5)


def _circuit(gates: int) -> Call:
    return partial(qasm.attention_circuit, *torch.randn(2, n := _wires(gates)), qvit.Pyramid(n))


def _classifier(jets: int) -> Call:
    return partial(qvit.JetClassifier().eval(), torch.rand(jets, 3, 125, 125), torch.rand(jets, 2))


#: Each gives the call for a size. Rows have 700 logits.
CASES: dict[str, tuple[Callable[[int], Call], tuple[int, int, int]]] = {
    "reference: rows": (lambda rows: partial(qiattn.reference, _logits(rows)), _ROWS),
    "accuracy.distance: rows": (_distance, _ROWS),
    **{
        f"run on {name}: rows": (partial(_backend, name), _ROWS)
        for name in ("torch", "model", "rtl", "rtos")
    },
    "run on tcp:// to model: rows": (lambda rows: _backend(_server(), rows), _ROWS),
    **{
        f"cache on {name}, {action}: tokens": (partial(_cached, name, action), _TOKENS)
        for name in ("torch", "model", "rtl", "rtos", "tcp://")
        for action in ("fill", "attend", "read")
    },
    "a model's step with the search: tokens": (_step, _TOKENS),
    "read_trace: requests": (_trace, (10, 90_000, 900_000)),
    "tile.pack: rows": (_pack, _ROWS),
    "tile.unpack: rows": (_unpack, _ROWS),
    "latency.tile_cycles: rows": (lambda rows: partial(tile_cycles, [_WIDTH] * rows, 5), _ROWS),
    "Ring.submit and System.run: tiles": (_firmware, (1, 1000, 10_000)),
    "qi_softmax: rows": (
        lambda n: partial(qiattn.torch.qi_softmax, torch.tensor(_logits(n))),
        _ROWS,
    ),
    "qi_softmax and its gradient: rows": (_gradient, _ROWS),
    "scaled_dot_product_attention: 1,000 logits a head": (_attention, (1, 1000, 10_000)),
    "enable and disable: layers": (_switch, (2, 30, 300)),
    "Plan.save and load: layers": (_plan, (2, 30, 300)),
    "Pyramid: gates": (
        lambda gates: partial(qvit.Pyramid(_wires(gates)), torch.randn(800, _wires(gates))),
        (28, 2016, 20_100),
    ),
    "qasm.attention_circuit: gates": (_circuit, (28, 2016, 20_100)),
    "UnaryLoader: vectors": (lambda n: partial(qvit.UnaryLoader(), torch.randn(n, 8)), _ROWS),
    "OrthogonalAttention: jets": (
        lambda jets: partial(qvit.OrthogonalAttention(8), torch.randn(jets, 26, 8)),
        (1, 32, 320),
    ),
    "JetClassifier: jets": (_classifier, (1, 32, 320)),
}


def _peak_mb() -> float:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _measure(name: str, size: int) -> tuple[float, float]:
    make, sizes = CASES[name]
    make(sizes[0])()
    timer = Timer(make(size))
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = _peak_mb()
    first_s = timer.timeit(1)
    megabytes = _peak_mb() - before
    return median(timer.repeat(max(1, min(round(0.5 / first_s), 1000)), 1)), megabytes


@click.command(help=__doc__)
@click.argument("names", nargs=-1)
def main(names: tuple[str, ...]) -> None:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["qiattn.torch", "qiattn.qvit"])
    click.echo("| Function | Sizes | Small | Usual | Ten times |\n|---|---|---|---|---|")
    missed = False
    for name, (_, sizes) in CASES.items():
        if names and not name.startswith(names):
            continue
        with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
            costs = list(pool.map(_measure, itertools.repeat(name), sizes, timeout=1800))
        cells = [f"{float(f'{1e3 * s:.2g}'):,g} ms, {megabytes:,.0f} MB" for s, megabytes in costs]
        click.echo(f"| {name} | {'; '.join(f'{n:,}' for n in sizes)} | {' | '.join(cells)} |")
        missed |= bool((costs[2] / np.maximum(costs[1], (_LEAST_S, _LEAST_MB))).max() > MOST_GROWTH)
    sys.exit(missed)


if __name__ == "__main__":
    main()

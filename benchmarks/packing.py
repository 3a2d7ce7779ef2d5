"""How fast the host turns logits into tiles, and replies into probabilities.

The backend answers at once, so all the time is the host's: the check for NaN, the conversion to
binary16, finding lengths, packing, unpacking and assembling the result. A causal shape's masked
logits count, as the host reads them too. Each figure is the best of several rounds, on one thread.
Exits with 1 if the target is missed.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from timeit import timeit

import click
import numpy as np
import torch
from service import InstantBackend

from qiattn import open_backend
from qiattn.backends.engine import Request
from qiattn.backends.tiled import TiledBackend
from qiattn.config import Config
from qiattn.engine import tiles
from qiattn.geometry import Geometry
from qiattn.torch.attention.offload import offloaded_softmax

LEAST_M_LOGITS_PER_S = 200

_SHAPES = [(32, 1, 1024), (32, 1, 16384), (12, 128, 128), (12, 512, 512), (12, 512, 2048)]
_ROUND_LOGITS = 1 << 21


def _cases() -> Iterator[tuple[str, np.ndarray]]:
    for shape in _SHAPES:
        _, queries, keys = shape
        name = "x".join(map(str, shape))
        logits = np.random.default_rng(0).standard_normal(shape, np.float32) * 3
        yield f"{name} full", logits
        if queries > 1:  # a lone query sees every key
            seen = np.tri(queries, keys, keys - queries, dtype=bool)
            yield f"{name} causal", np.where(seen, logits, np.finfo(np.float32).min)


def _interfaces(logits: np.ndarray, backend: TiledBackend) -> list[Callable[[], object]]:
    with np.errstate(over="ignore"):  # masks become -inf
        half = logits.astype(np.float16)
    return [
        partial(backend.run, half),
        partial(backend.run, logits),
        partial(offloaded_softmax, torch.from_numpy(logits), Config(), backend),
    ]


def _engine_costs(rounds: int) -> tuple[float, float]:
    """For a layer of TinyLlama's: the seconds to pack a step, and the numbers coded a second."""
    backend, replies = open_backend("model"), {}
    answer = backend.engine.answer

    def answer_at_once(requests: list[Request]) -> list[np.ndarray]:
        sizes = tuple(tiles.reply_words(each.words) for each in requests)
        if sizes not in replies:
            replies[sizes] = answer(requests)
        return replies[sizes]

    backend.engine.answer = answer_at_once
    tokens = np.random.default_rng(0).standard_normal((2, 4, 8192, 64), np.float32)
    cache = backend.open_cache(heads=4, width=64, capacity=16_384)
    coding_s = timeit(lambda: cache.append(*tokens), number=1)

    def step() -> None:
        cache.append(*tokens[:, :, :1])
        cache.attend(tokens[0, 0, :32])

    return min(timeit(step, number=64) for _ in range(rounds)) / 64, tokens.size / coding_s


@click.command(help=__doc__)
@click.option("--rounds", default=7, type=click.IntRange(min=1), show_default=True)
@click.option("--lanes", default=4, show_default=True, help="The board's core has 4.")
def main(rounds: int, lanes: int) -> None:
    torch.set_num_threads(1)
    backend = InstantBackend(Geometry(lanes=lanes))
    click.echo(f"{'M logits/s':20}{'numpy float16':>15}{'numpy float32':>15}{'torch float32':>15}")
    misses = 0
    for name, logits in _cases():
        calls = max(1, _ROUND_LOGITS // logits.size)
        interfaces = _interfaces(logits, backend)
        seconds = [[timeit(call, number=calls) for call in interfaces] for _ in range(rounds)]
        rates = calls * logits.size / np.min(seconds, axis=0) / 1e6
        misses += int((rates < LEAST_M_LOGITS_PER_S).sum())
        click.echo(f"{name:20}" + "".join(f"{rate:15.0f}" for rate in rates))
    step_s, per_s = _engine_costs(rounds)
    click.echo(
        f"For the engine: {1e3 * step_s:.2f} ms a step, and {per_s / 1e6:.0f} M numbers/s uploaded"
    )
    click.echo(f"Figures below the target of {LEAST_M_LOGITS_PER_S}: {misses}")
    sys.exit(1 if misses else 0)


if __name__ == "__main__":
    main()

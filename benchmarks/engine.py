"""The engine's decode steps beside an ideal dense engine. Every figure is simulated.

TEXT is a long text, such as a book. The dense engine reads 8-bit keys and values at all of the
memory's bandwidth, and takes no other time. Only step tiles are counted, each with its new token's
writes. Exits with 1 if a target is missed, or if a reply differs from the fixed-point model's.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import torch

from qiattn import Config, Search, open_backend, tile
from qiattn.cli.doctor_gpu import head_shape
from qiattn.demo.checked import CLOCK_MHZ, MEMORY_MB_S, CheckedBackend, Step, fetched_share, kind_of
from qiattn.engine import model as engine_model
from qiattn.engine.latency import BYTES_PER_CYCLE
from qiattn.engine.tiles import HEADER, Kind
from qiattn.progress import progress
from qiattn.quality.windows import cut_windows, read_corpus
from qiattn.testbed.shapes import SHAPES
from qiattn.torch.huggingface.language_model import LanguageModel
from qiattn.torch.huggingface.layers import QiAttention
from qiattn.torch.huggingface.switch import replaced
from qiattn_sim.engine import RtlEngine

#: Each is what must be reached, and the aim. Busy is the share of the memory's bandwidth in use.
SPEED, BUSY, GENERATED_BUSY = (3, 3.7), (0.77, 0.93), (0.65, 0.85)
CONTEXT, GENERATED_CONTEXT = 8192, 16_384
GENERATED_SHARE, SHARE_TOLERANCE = 0.1, 0.01

_GENERATED_HEADS = 4
# The standard deviation of the generated heads' logits.
_SHARPNESS = 2.5
# The searches for the last tokens of the captured heads, in order.
_SEARCHES = (Search(0), Search(), Search())


class Layer(NamedTuple):
    """The last tokens' ``[steps, query heads, width]``, and ``[heads, tokens, width]`` of all."""

    queries: np.ndarray
    keys: np.ndarray
    values: np.ndarray
    scale: float | None = None


class Preloaded(RtlEngine):
    """Puts an upload straight into the simulated memory, since only steps are measured."""

    def _exchange(self, requests: list[np.ndarray]) -> list[np.ndarray]:
        (request,) = requests
        if kind_of(request) != Kind.STORE:
            return super()._exchange(requests)
        base = HEADER.decode(tile.header_of(request.data.cast("B")))["base"]
        return [engine_model.answer(request, self.simulated.memory[base:]).reply]


class Measured:
    """Sums over some steps of one backend."""

    def __init__(self, backend: CheckedBackend, steps: Sequence[Step]) -> None:
        self.cycles = sum(step.cycles for step in steps)
        self.fetched = fetched_share(steps)
        self.speed = backend.dense_bytes(steps) / BYTES_PER_CYCLE / self.cycles
        self.busy = sum(step.bytes_read for step in steps) / BYTES_PER_CYCLE / self.cycles
        self.margins = np.array([step.most_cycles / step.cycles - 1 for step in steps])
        self.head_cycles = self.cycles / sum(len(step.fetched) for step in steps)

    def row(self, title: str) -> str:
        return (
            f"{title:<32}{self.fetched:8.1%}{self.head_cycles:13,.0f}{self.speed:8.2f}x"
            f"{self.busy:8.1%}{self.margins.min():+10.1%}{self.margins.mean():+8.1%}"
            f"{self.margins.max():+8.1%}"
        )


def _captured(model: Any, ids: torch.Tensor) -> list[Layer]:
    attention, layers = QiAttention(model, Config()), []

    def keeping(name: str, call: Any) -> Any:
        queries = call.query[0, :, -len(_SEARCHES) :].transpose(0, 1)
        arrays = (each.numpy().copy() for each in (queries, call.key[0], call.value[0]))
        layers.append(Layer(*arrays, call.scale))
        return attention(name, call)

    with replaced(model, keeping):
        model(ids, logits_to_keep=1, use_cache=False)
    return layers


def _generated(name: str) -> Layer:
    """Independent normal numbers, so the tokens that are fetched lie all over the context."""
    shape, rng = head_shape(name), np.random.default_rng(0)
    query_heads = _GENERATED_HEADS * shape.heads // shape.groups
    queries = _SHARPNESS * rng.standard_normal((1, query_heads, shape.width))
    sizes = (2, _GENERATED_HEADS, GENERATED_CONTEXT, shape.width)
    return Layer(queries, *rng.standard_normal(sizes, np.float32))


def _search_for_share(layer: Layer) -> Search:
    """The level at which the fixed-point model fetches the wanted share, found by bisection."""
    heads, tokens, width = layer.keys.shape
    low, high = 0.01, 1000
    with open_backend("model") as backend:
        cache = backend.open_cache(heads=heads, width=width, capacity=tokens)
        cache.append(layer.keys, layer.values)
        for _ in range(10):
            level = (low * high) ** 0.5
            cache.attend(layer.queries[-1], search=Search(level))
            is_too_many = cache.fetched.mean() > GENERATED_SHARE * tokens
            low, high = (level, high) if is_too_many else (low, level)
    return Search(level)


def _decode(backend: CheckedBackend, layer: Layer, searches: Sequence[Search]) -> list[list[Step]]:
    """The tiles of each step. There is one for each piece, unless a logit saturates."""
    (heads, tokens, width), steps = layer.keys.shape, []
    with backend.open_cache(heads=heads, width=width, capacity=tokens) as cache:
        prompt = tokens - len(searches)
        cache.append(layer.keys[:, :prompt], layer.values[:, :prompt])
        for at, (queries, search) in enumerate(zip(layer.queries, searches, strict=True), prompt):
            backend.engine.steps = []
            cache.append(layer.keys[:, at : at + 1], layer.values[:, at : at + 1])
            cache.attend(queries, Config(), search, scale=layer.scale)
            steps.append(backend.engine.steps)
    return steps


@click.command(help=__doc__)
@click.argument("text", type=Path)
@click.option("--model", "name", default="HuggingFaceTB/SmolLM2-135M", show_default=True)
@torch.no_grad()
def main(text: Path, name: str) -> None:
    loaded, backend = LanguageModel(name), CheckedBackend(Preloaded())
    # The window that benchmarks/search.py uses, past a book's front matter.
    ids = cut_windows(loaded, read_corpus(text), CONTEXT, 4, least=4)[1:2]
    layers = _captured(loaded.model, ids)
    dense_steps, searched_steps = [], []
    for layer in progress(layers, unit="layer"):
        first, *others = _decode(backend, layer, _SEARCHES)
        dense_steps += first
        searched_steps += [step for own in others for step in own]
    dense, searched = Measured(backend, dense_steps), Measured(backend, searched_steps)

    click.echo(f"Simulated at {CLOCK_MHZ:.3f} MHz, with memory of {MEMORY_MB_S:,.0f} MB/s")
    click.echo(f"{'':32}{'':8}{'cycles a':>13}{'against':>9}{'':8}{'formula over the cycles':>26}")
    click.echo(
        f"{'':32}{'fetched':>8}{'k/v head':>13}{'dense':>9}{'busy':>8}"
        f"{'least':>10}{'mean':>8}{'most':>8}"
    )
    click.echo(f"Captured from {name}: {len(layers)} layers, {CONTEXT:,} tokens")
    click.echo(searched.row("  searching"))
    click.echo(dense.row("  level 0"))
    targets = [
        ("speed against dense", searched.speed, SPEED, "{:.2f}x"),
        ("busy, searching", searched.busy, BUSY, "{:.1%}"),
        ("busy, level 0", dense.busy, BUSY, "{:.1%}"),
    ]

    click.echo(f"Generated heads: {_GENERATED_HEADS} key/value heads, {GENERATED_CONTEXT:,} tokens")
    generated = []
    for shape in SHAPES:
        layer = _generated(shape)
        search = _search_for_share(layer)
        generated.append(found := Measured(backend, *_decode(backend, layer, [search])))
        click.echo(found.row(f"  {shape}, level {search.level:.1f}"))
        targets.append((f"busy, {shape}'s shape", found.busy, GENERATED_BUSY, "{:.1%}"))

    cycles = searched.cycles / (len(_SEARCHES) - 1)
    rate = 1e6 * CLOCK_MHZ / cycles
    click.echo(
        f"\nAttention alone on the captured heads: {cycles:,.0f} cycles a token, or {rate:.1f} "
        f"tokens a second. Level 0 gives {1e6 * CLOCK_MHZ / dense.cycles:.1f}, and the dense "
        f"engine {rate / searched.speed:.1f}.\n"
    )
    for title, value, (must, aim), form in targets:
        verdict = "MISSED" if value < must else "met" if value < aim else "met, and the aim too"
        shown = (form.format(each) for each in (value, must, aim))
        click.echo("{:<32}{:>7}   must {}, aim {}: {}".format(title, *shown, verdict))
    checks = {
        "The formula is never under the cycles": all(
            each.margins.min() >= 0 for each in (dense, searched, *generated)
        ),
        f"Generated heads fetch {GENERATED_SHARE:.0%}, to within {SHARE_TOLERANCE:.0%}": all(
            abs(each.fetched - GENERATED_SHARE) <= SHARE_TOLERANCE for each in generated
        ),
        "Every step's reply equals the fixed-point model's": not backend.engine.replies_differing,
    }
    for title, holds in checks.items():
        click.echo(f"{title}: {'yes' if holds else 'NO'}")
    sys.exit(not all(checks.values()) or any(value < must for _, value, (must, _), _ in targets))


if __name__ == "__main__":
    main()

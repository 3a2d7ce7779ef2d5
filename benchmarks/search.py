"""The search on the CPU beside the unmodified model and torch's SDPA, measured in one run.

TEXT is a long text, such as a book. The variants take turns at every token. Exits with 1 if a
target is missed.
"""

import sys
from itertools import product
from pathlib import Path
from time import perf_counter
from typing import Any

import click
import numpy as np
import torch
from transformers import DynamicCache, StaticCache

from qiattn import Config, Search
from qiattn.cli.doctor_gpu import head_shape
from qiattn.diagnostics.kernel_speed import CONTEXTS, time_search, time_search_on
from qiattn.quality.windows import cut_windows, read_corpus
from qiattn.testbed.shapes import SHAPES
from qiattn.torch import enable
from qiattn.torch.huggingface.language_model import LanguageModel, step
from qiattn.torch.huggingface.layers import QiAttention
from qiattn.torch.huggingface.switch import replaced

LEAST_ATTENTION_GAIN, MOST_P95, MOST_PREFILL, MOST_MEMORY = 3, 0.75, 1.15, 1.15
#: By context and batch. At the short contexts, the last 2% is within the noise.
LEAST_GAINS = {(128, 1): 0.98, (1024, 1): 0.98, (8192, 1): 1.45, (8192, 4): 2}
# Two pages fill in this many steps.
_STEPS = 128
_SEARCHES = {"unmodified": None, "static cache": None, "level 0": Search(0), "search": Search()}


def _timed_step(model: Any, ids: torch.Tensor, cache: Any = None) -> tuple[float, Any]:
    start = perf_counter()
    cache = step(model, ids, cache)[1]
    return perf_counter() - start, cache


def _decode(models: dict[str, Any], ids: torch.Tensor) -> dict[str, np.ndarray]:
    """Each variant's seconds for each of the last tokens. All start from one exact prefill."""
    prompt, config = ids.shape[1] - _STEPS, models["search"].config
    prefilled = [step(models["search"], row[None, :prompt])[1].layers for row in ids]
    caches = {name: DynamicCache(config=config) for name in models}
    caches["static cache"] = StaticCache(config, max_cache_len=ids.shape[1])
    for number, layers in enumerate(zip(*prefilled, strict=True)):
        keys, values = (torch.cat([getattr(x, n) for x in layers]) for n in ("keys", "values"))
        for cache in caches.values():
            cache.update(keys, values, number)
    del prefilled
    times: dict[str, list[float]] = {name: [] for name in models}
    for at in range(prompt, ids.shape[1]):
        for name in np.roll(list(models), at):
            times[name].append(_timed_step(models[name], ids[:, at : at + 1], caches[name])[0])
    # The first step pages the cache, which a real prefill would have done.
    return {name: np.array(own[1:]) for name, own in times.items()}


def _real_heads(model: Any, ids: torch.Tensor) -> list[Any]:
    """Each layer's last query, and its keys and values."""
    attention, found = QiAttention(model, Config()), []

    def keeping(name: str, call: Any) -> Any:
        found.append([each.contiguous() for each in (call.query[:, :, -1:], call.key, call.value)])
        return attention(name, call)

    with replaced(model, keeping):
        model(ids, logits_to_keep=1, use_cache=False)
    return found


def _prefill(models: dict[str, Any], ids: torch.Tensor) -> bool:
    (theirs, plain), (ours, paged) = (_timed_step(models[n], ids) for n in ("unmodified", "search"))
    memory = sum(layer.pages.nbytes for layer in paged.layers)
    memory /= sum(layer.keys.nbytes + layer.values.nbytes for layer in plain.layers)
    click.echo(f"Prefill of {ids.shape[1]}: {ours:.1f} s, and {theirs:.1f} s with SDPA")
    click.echo(f"Cache memory: {memory - 1:+.1%}")
    return ours > MOST_PREFILL * theirs or memory > MOST_MEMORY


@click.command(help=__doc__)
@click.argument("text", type=Path)
@click.option("--model", "name", default="HuggingFaceTB/SmolLM2-135M", show_default=True)
@torch.no_grad()
def main(text: Path, name: str) -> None:
    loaded = {variant: LanguageModel(name) for variant in _SEARCHES}
    models = {variant: each.model for variant, each in loaded.items()}
    for model in models.values():  # where the weights lie in memory is worth a few percent
        model.load_state_dict(models["search"].state_dict(), assign=True)
    windows = cut_windows(loaded["search"], read_corpus(text), 8192, 4, least=4)
    found = time_search_on(_real_heads(models["search"], windows[1:2]))
    gain = found.torch_seconds / found.seconds
    click.echo(
        f"Attention alone at 8192: {1e6 * found.seconds:.0f} us a layer, SDPA "
        f"{1e6 * found.torch_seconds:.0f}: {gain:.1f}x, with {found.fetched_share:.1%} fetched"
    )
    for variant, search in _SEARCHES.items():
        if search:
            enable(models[variant], search=search)
    missed = _prefill(models, windows[1:2]) or gain < LEAST_ATTENTION_GAIN

    click.echo("context batch" + "".join(f"{n:>16}" for n in models) + "   (mean and p95, ms)")
    for (context, batch), least_gain in LEAST_GAINS.items():
        # A short context starts at its size, and the longest ends there.
        times = _decode(models, windows.roll(-1, 0)[:batch, : context + _STEPS])
        p95 = {variant: np.percentile(own, 95) for variant, own in times.items()}
        cells = (f"{1e3 * times[n].mean():9.1f}{1e3 * p95[n]:7.1f}" for n in models)
        gain = times["unmodified"].mean() / times["search"].mean()
        click.echo(f"{context:7}{batch:6}{''.join(cells)}   {gain:.2f}x")
        missed |= gain < least_gain or (
            context > 1024 and p95["search"] > MOST_P95 * p95["unmodified"]
        )

    click.echo("Attention alone on generated heads, in float32:")
    for shape, context in product(SHAPES, CONTEXTS):
        found = time_search(head_shape(shape), context, 1, torch.empty(0))
        ours, theirs = 1e6 * found.seconds, 1e6 * found.torch_seconds
        click.echo(
            f"{shape:>12}{context:7}{ours:8.0f} us, SDPA {theirs:6.0f}: {theirs / ours:4.1f}x, "
            f"with {found.fetched_share:.0%} fetched"
        )
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()

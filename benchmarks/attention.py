"""A model under QI-Attn beside eager attention and SDPA, measured in one run.

Exits with 1 if a target is missed.
"""

import multiprocessing
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import click
import torch
from softmax import medians
from transformers import AutoConfig, AutoModel

from qiattn.torch import disable, enable
from qiattn.torch.huggingface.language_model import LanguageModel, step

MOST_DECODE_LOSS = 0.03
MOST_EXTRA_MB = 1000
_KINDS = ("eager", "sdpa", "qiattn")


def _switch(model: Any, kind: str) -> None:
    disable(model)
    if kind == "qiattn":
        enable(model)
    else:
        model.set_attn_implementation(kind)


def _decoder(model: Any, ids: torch.Tensor) -> Callable[[], None]:
    cache = step(model, ids)[1]

    def decode() -> None:
        step(model, ids[:, -1:], cache)
        cache.crop(-1)

    return decode


@torch.no_grad()
def _peak_mb(name: str, kind: str, tokens: int, padded: bool) -> float:
    """One layer of the model is enough: each layer's attention is freed before the next."""
    config = AutoConfig.from_pretrained(name, num_hidden_layers=1, max_position_embeddings=tokens)
    model = AutoModel.from_config(config, dtype=torch.float32).eval()
    _switch(model, kind)
    mask = torch.ones(1, tokens, dtype=torch.long)
    mask[:, :5] = not padded
    model(torch.zeros_like(mask), attention_mask=mask, use_cache=False)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _in_a_new_process(*arguments: Any) -> float:
    # Not spawned from here, because a child starts from its parent's peak.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_peak_mb, *arguments).result(timeout=1800)


@click.command(help=__doc__)
@click.argument("name", default="HuggingFaceTB/SmolLM2-135M")
@click.option("--context", default=1024, show_default=True)
@click.option("--long-context", default=16_384, show_default=True)
@torch.no_grad()
def main(name: str, context: int, long_context: int) -> None:
    least = _in_a_new_process(name, "sdpa", long_context, False)
    extras = [_in_a_new_process(name, "qiattn", long_context, p) - least for p in (False, True)]
    click.echo(
        f"Peak memory at {long_context} tokens, over unpadded SDPA's {least:.0f} MB: "
        f"{extras[0]:+.0f} MB, or {extras[1]:+.0f} MB with padding"
    )
    models = [LanguageModel(name).model for _ in _KINDS]
    for model, kind in zip(models, _KINDS, strict=True):
        _switch(model, kind)
    ids = torch.randint(1000, (1, context), generator=torch.Generator().manual_seed(0))
    prefill = medians([partial(model, ids, logits_to_keep=1) for model in models], 1, 3)
    decode = medians([_decoder(model, ids) for model in models], 1, 40)
    for kind, first_s, next_s in zip(_KINDS, prefill, decode, strict=True):
        click.echo(
            f"{kind:7} prefill {1e3 * first_s:7.0f} ms   decode {1e3 * next_s:6.1f} ms a token"
        )
    sys.exit(decode[2] > (1 + MOST_DECODE_LOSS) * decode[0] or max(extras) > MOST_EXTRA_MB)


if __name__ == "__main__":
    main()

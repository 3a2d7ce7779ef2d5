"""Perplexity against softmax for one model, on texts of your own. Every figure is measured.

A plan is calibrated on the first text. As a control, a temperature for each head is learned from
the same windows. Exits with 1 if a target is missed.
"""

import sys
from collections import defaultdict
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch

from qiattn import Config
from qiattn.quality.calibrate import TOKENS, calibrate, fit, split, with_softmax
from qiattn.quality.evaluate import Comparison, score
from qiattn.quality.windows import cut_windows, read_corpus
from qiattn.torch import qi_softmax
from qiattn.torch.huggingface.language_model import LanguageModel
from qiattn.torch.huggingface.switch import enabled

MOST_DEFAULT_CHANGE = 0.01
MOST_FIXED_POINT_CHANGE = 0.001


def _tempered(model: Any, windows: torch.Tensor) -> partial[AbstractContextManager[None]]:
    heads = model.config.num_attention_heads
    gains: dict[str, torch.Tensor] = defaultdict(lambda: torch.ones(heads, 1, 1))

    def softmax(layer: str, logits: torch.Tensor) -> torch.Tensor:
        # A finite mask, because the gain's gradient would be zero times infinity.
        return qi_softmax(logits.clamp(min=-1e6) * gains[layer], Config(iterations=0))

    attached = partial(with_softmax, model, softmax)
    with attached():
        score(model, windows[:1, :2])  # meets every layer
    fit(model, windows, softmax, list(gains.values()), rate=0.02)
    return attached


@click.command(help=__doc__)
@click.argument("name")
@click.argument("calibration_text", type=Path)
@click.argument("test_texts", type=Path, nargs=-1, required=True)
@click.option("--context", default=1024, show_default=True)
@click.option("--windows", default=32, show_default=True)
def main(
    name: str, calibration_text: Path, test_texts: tuple[Path, ...], context: int, windows: int
) -> None:
    loaded = LanguageModel(name)
    model, missed = loaded.model, False
    learned_from = cut_windows(loaded, read_corpus(calibration_text), context, TOKENS // context, 8)
    settings = {
        "default": partial(enabled, model, Config()),
        "model backend": partial(enabled, model, Config(), "model"),
        "paper": partial(enabled, model, Config.paper()),
        "plan": partial(enabled, model, calibrate(model, name, learned_from)[0]),
        "temperatures": _tempered(model, split(learned_from)[0]),
    }
    for text in test_texts:
        ids = cut_windows(loaded, read_corpus(text), context, windows, windows)
        losses = {"softmax": score(model, ids)}
        for setting, switched in settings.items():
            with switched():
                losses[setting] = score(model, ids)
            against = "default" if setting == "model backend" else "softmax"
            found = Comparison.of(losses[against], losses[setting])
            click.echo(
                f"{name} {context} {text.name}: {setting} {found.perplexity:.3f}, "
                f"against {against} {found.baseline:.3f}: {found.change:+.3%} {found}"
            )
            missed |= setting == "default" and abs(found.change) > MOST_DEFAULT_CHANGE
            missed |= against == "default" and abs(found.change) > MOST_FIXED_POINT_CHANGE
            missed |= setting == "plan" and text == test_texts[0] and found.change >= 0
    sys.exit(missed)


if __name__ == "__main__":
    main()

"""``qiattn generate``: continue a prompt with QI-Attn switched on."""

import json
import time
from typing import Any

import attrs
import click

from qiattn.backends import Backend, opened_backend
from qiattn.cli.options import (
    backend_option,
    describe_placement,
    describe_setting,
    json_option,
    placement_options,
    search_options,
    setting_options,
)
from qiattn.config import Config
from qiattn.placement import Placement, in_words
from qiattn.plan import Plan
from qiattn.progress import LOADING, notice, progress
from qiattn.search import Search


@click.command()
@click.argument("model")
@click.argument("prompt")
@backend_option
@click.option("--lanes", type=int, help="Logits a cycle, for the model and rtl backends.")
@click.option("--max-new-tokens", type=click.IntRange(min=1), default=32, help="Most tokens added.")
@placement_options
@setting_options
@search_options
@json_option
def generate(
    model: str,
    prompt: str,
    backend: str,
    lanes: int | None,
    max_new_tokens: int,
    placement: Placement,
    config: Config | Plan,
    search: Search | None,
    as_json: bool,
) -> None:
    """Continue PROMPT greedily with MODEL, a Hugging Face name or a folder."""
    with opened_backend(backend, lanes) as opened:
        outcome = _continue(
            model, placement, prompt, max_new_tokens, config, search, opened or backend
        )
        counters = attrs.asdict(opened.counters()) if opened else None

    fetched_share = None
    if counters and counters["tokens_searched"]:
        fetched_share = counters["tokens_fetched"] / counters["tokens_searched"]
    where = describe_placement(placement)
    if as_json:
        request = {"model": model, "backend": backend, **where, **describe_setting(config, search)}
        outcome |= {"fetched_share": fetched_share, "counters": counters}
        click.echo(json.dumps({**request, "prompt": prompt, **outcome}))
        return
    click.echo(prompt + outcome["continuation"])
    summary = f"{outcome['new_tokens']} tokens in {outcome['seconds']:.1f} s (measured)"
    summary += f" on {in_words(**where)}"
    if fetched_share is not None:
        summary += f", fetching {fetched_share:.1%} of the cache on the {backend} backend"
    elif counters and not search:
        summary += f", {counters['rows']:,} attention rows on the {backend} backend"
    if counters and counters["cycles"]:
        source = "simulated" if opened and opened.simulated else "counted by the core"
        summary += f", {counters['cycles']:,} cycles ({source})"
    click.echo(summary, err=True)


def _continue(
    name: str,
    placement: Placement,
    prompt: str,
    max_new_tokens: int,
    config: Config | Plan,
    search: Search | None,
    backend: str | Backend,
) -> dict[str, Any]:
    with notice(LOADING):
        from qiattn.torch.huggingface.language_model import LanguageModel
        from qiattn.torch.huggingface.switch import enabled

    language_model = LanguageModel(name, placement)
    with (
        enabled(language_model.model, config, backend, search),
        progress(total=max_new_tokens, unit="token") as bar,
    ):
        start = time.perf_counter()
        text, tokens = language_model.generate(prompt, max_new_tokens, on_token=bar.update)
        return {"continuation": text, "new_tokens": tokens, "seconds": time.perf_counter() - start}

"""``qiattn generate``: continue a prompt with QI-Attn switched on."""

import json
import sys
import time
from typing import TYPE_CHECKING, Any

import attrs
import click

from qiattn.backends import opened_backend
from qiattn.cli.options import (
    Number,
    backend_option,
    describe_placement,
    describe_setting,
    json_option,
    placement_options,
    search_options,
    setting_options,
    those_given,
)
from qiattn.config import Config
from qiattn.placement import Placement, in_words
from qiattn.plan import Plan
from qiattn.progress import LOADING, notice, printable, progress, say
from qiattn.search import Search

if TYPE_CHECKING:
    from qiattn.torch.huggingface.language_model import LanguageModel, Sampling


@click.command()
@click.argument("model")
@click.argument("prompt")
@backend_option
@click.option("--lanes", type=int, help="Logits a cycle, for the model and rtl backends.")
@click.option("--max-new-tokens", type=click.IntRange(min=1), default=32, help="Most tokens added.")
@click.option("--chat", is_flag=True, help="Give PROMPT to an instruct model as a user's message.")
@click.option(
    "--temperature", type=Number(0, 100), help="Above 0, sample by --seed.  [default: greedy]"
)
@click.option("--top-k", type=click.IntRange(min=1), help="Sample from so many likeliest tokens.")
@click.option("--top-p", type=Number(0, 1, min_open=True), help="Or from so much probability.")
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
    chat: bool,
    **drawing: Any,
) -> None:
    """Continue PROMPT with MODEL, a Hugging Face name or a folder. The text is streamed."""
    given = {} if drawing["temperature"] == 0 else those_given(drawing)
    with opened_backend(backend, lanes) as opened:
        with notice(LOADING):
            from qiattn.torch.huggingface.language_model import LanguageModel, Sampling
            from qiattn.torch.huggingface.switch import enabled

        loaded = LanguageModel(model, placement)
        loaded.encode(
            prompt, room=max_new_tokens, chat=chat
        )  # so that an error comes before any text
        seed = config.seed if isinstance(config, Config) else 0
        sampling = Sampling(**given, seed=seed) if given else None
        with enabled(loaded.model, config, opened or backend, search):
            outcome = _continue(loaded, prompt, max_new_tokens, chat, sampling, quietly=as_json)
        counters = attrs.asdict(opened.counters()) if opened else None

    fetched_share = None
    if counters and counters["tokens_searched"]:
        fetched_share = counters["tokens_fetched"] / counters["tokens_searched"]
    where = describe_placement(placement)
    if as_json:
        request = {"model": model, "backend": backend, **where, **describe_setting(config, search)}
        request |= {"chat": chat, "sampling": sampling and sampling._asdict()}
        outcome |= {"fetched_share": fetched_share, "counters": counters}
        say(json.dumps({**request, "prompt": prompt, **outcome}))
        return
    summary = f"{outcome['new_tokens']} tokens in {outcome['seconds']:.1f} s (measured)"
    summary += f" on {in_words(**where)}"
    if fetched_share is not None:
        summary += f", fetching {fetched_share:.1%} of the cache on the {backend} backend"
    elif counters and not search:
        summary += f", {counters['rows']:,} attention rows on the {backend} backend"
    if counters and counters["cycles"]:
        source = "simulated" if opened and opened.simulated else "counted by the core"
        summary += f", {counters['cycles']:,} cycles ({source})"
    say(summary, err=True)
    if outcome["new_tokens"] == 1 < max_new_tokens and loaded.tokenizer.chat_template and not chat:
        say("The model stopped at once. It is an instruct model: add --chat.", err=True)


def _continue(
    loaded: "LanguageModel",
    prompt: str,
    max_new_tokens: int,
    chat: bool,
    sampling: "Sampling | None",
    *,
    quietly: bool,
) -> dict[str, Any]:
    def write(text: str) -> None:
        if not quietly:
            # A file or a pipe gets the model's own characters.
            click.echo(printable(text) if sys.stdout.isatty() else text, nl=False, color=True)

    write("" if chat else prompt)
    # Text that appears as it comes needs no bar, and would be torn by one.
    is_shown = not quietly and sys.stdout.isatty()
    with progress(total=max_new_tokens, unit="token", disable=is_shown or None) as bar:
        start = time.perf_counter()
        text, tokens = loaded.generate(
            prompt, max_new_tokens, bar.update, on_text=write, chat=chat, sampling=sampling
        )
        seconds = time.perf_counter() - start
    write("\n")
    return {"continuation": text, "new_tokens": tokens, "seconds": seconds}

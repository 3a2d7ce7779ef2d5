"""``qiattn eval`` and ``qiattn calibrate``: perplexity on the user's own text."""

import json
from pathlib import Path

import attrs
import click

from qiattn.backends import opened_backend
from qiattn.cli.options import (
    FILE,
    Number,
    backend_option,
    describe_placement,
    describe_setting,
    json_option,
    placement_options,
    setting_options,
)
from qiattn.config import Config
from qiattn.errors import QiattnError
from qiattn.files import check_writable
from qiattn.placement import Placement, in_words
from qiattn.plan import Plan
from qiattn.progress import LOADING, notice, progress

_LONGEST_DEFAULT_CONTEXT = 1024

_text_option = click.option("--text", type=FILE, required=True, help="A UTF-8 text file.")
_context_option = click.option(
    "--context",
    type=click.IntRange(min=2),
    help=f"Tokens in a window.  [default: {_LONGEST_DEFAULT_CONTEXT}, or the model's most]",
)


@click.command("eval")
@click.argument("model")
@_text_option
@_context_option
@click.option("--windows", type=click.IntRange(min=2), default=32, help="The most to score.")
@backend_option
@placement_options
@setting_options
@click.option(
    "--limit", type=Number(min=-100), default=2.0, help="Fail if perplexity rises by more percent."
)
@click.option("--picture", type=FILE, default="build/heads.png", help="Where the heat maps go.")
@json_option
def evaluate(
    model: str,
    text: Path,
    context: int | None,
    windows: int,
    backend: str,
    placement: Placement,
    config: Config | Plan,
    limit: float,
    picture: Path,
    as_json: bool,
) -> None:
    """Measure MODEL's perplexity under QI-Attn, beside softmax's on the same windows."""
    with notice(LOADING):
        from qiattn.quality import evaluate as quality
        from qiattn.quality.picture import save_heat_maps
        from qiattn.quality.windows import cut_windows, read_corpus
        from qiattn.torch.huggingface.language_model import LanguageModel

    where = describe_placement(placement)
    corpus = read_corpus(text)
    check_writable(picture)
    with opened_backend(backend) as opened:
        loaded = LanguageModel(model, placement)
        context = context or _default_context(loaded.context)
        ids = cut_windows(loaded, corpus, context, windows, least=2)
        with progress(total=2 * len(ids), unit="window") as bar:
            found = quality.evaluate(loaded.model, ids, config, opened, bar.update)
    result = found.comparison
    save_heat_maps(found, f"{model}: perplexity {result}", picture)
    passed = 100 * result.change <= limit
    if as_json:
        request = {"model": model, "backend": backend, "context": context} | where
        outcome = {"amplified": found.amplified, "moved": found.moved, "passed": passed}
        click.echo(json.dumps(request | describe_setting(config) | attrs.asdict(result) | outcome))
    else:
        shares = [share for layer in found.amplified for share in layer]
        click.echo(
            f"Measured on {result.windows} windows of {context} tokens, on {in_words(**where)}"
        )
        click.echo(
            f"  softmax  {result.baseline:8.3f}\n  QI-Attn  {result.perplexity:8.3f}  {result}"
        )
        click.echo(f"{sum(shares) / len(shares):.1%} of rows were amplified. By head: {picture}")
    if not passed:
        raise QiattnError(f"perplexity changed by {result.change:+.2%}: the limit is {limit:g}%")


@click.command()
@click.argument("model")
@_text_option
@_context_option
@click.option(
    "--windows",
    type=click.IntRange(min=8),
    help="The most to use; a quarter are held out.  [default: those of 32K tokens]",
)
@placement_options
@click.option("-o", "--output", type=FILE, default="plan.json", help="Where the plan goes.")
@click.option("--force", is_flag=True, help="Replace the output if it exists.")
@json_option
def calibrate(
    model: str,
    text: Path,
    context: int | None,
    windows: int | None,
    placement: Placement,
    output: Path,
    force: bool,
    as_json: bool,
) -> None:
    """Learn settings for each of MODEL's heads, and write them as a plan."""
    if output.exists() and not force:
        raise QiattnError(f"{output} exists: choose another --output, or add --force")

    with notice(LOADING):
        from qiattn.quality import calibrate as learning
        from qiattn.quality.windows import cut_windows, read_corpus
        from qiattn.torch.huggingface.language_model import LanguageModel

    where = describe_placement(placement)
    corpus = read_corpus(text)
    check_writable(output)
    loaded = LanguageModel(model, placement)
    context, least = context or _default_context(loaded.context), 2 * learning.HELD_OUT
    most = windows or max(learning.TOKENS // context, least)
    ids = cut_windows(loaded, corpus, context, most, least)
    with progress(total=2 * len(ids), unit="window") as bar:
        plan, check = learning.calibrate(loaded.model, model, ids, bar.update)
    if helps := check.change < 0:
        plan.save(output)
    if as_json:
        written = {"plan": str(output) if helps else None, "context": context}
        click.echo(json.dumps(written | where | attrs.asdict(check)))
    elif helps:
        click.echo(f"Calibrated on {in_words(**where)}")
        click.echo(f"Perplexity, measured on {check.windows} held-out windows: {check}")
        click.echo(f"Wrote {output}. Use it with --plan, or qiattn.Plan.load")
    if not helps:
        raise QiattnError(
            f"no plan was written, because held-out perplexity did not fall: {check}. Try more text"
        )


def _default_context(longest: int | None) -> int:
    return min(longest or _LONGEST_DEFAULT_CONTEXT, _LONGEST_DEFAULT_CONTEXT)

"""``qiattn eval`` and ``qiattn calibrate``: quality on the user's own text."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import click

from qiattn.backends import Backend, opened_backend
from qiattn.cli.options import (
    FILE,
    Number,
    backend_option,
    describe_placement,
    describe_setting,
    json_option,
    placement_options,
    search_options,
    setting_options,
)
from qiattn.config import Config
from qiattn.errors import InputError, QiattnError
from qiattn.files import check_writable
from qiattn.placement import Placement, in_words
from qiattn.plan import Plan
from qiattn.progress import LOADING, notice, progress, say
from qiattn.search import LONGEST_UNSEARCHED, Search

if TYPE_CHECKING:
    from qiattn.quality.evaluate import Evaluation

_LONGEST_DEFAULT_CONTEXT, _WINDOWS = 1024, 32
# The search is for long contexts, where a window takes about a minute on a small CPU.
_LONGEST_SEARCHED_CONTEXT, _SEARCHED_WINDOWS = 8192, 4
_LIMIT, _ENCODER_LIMIT = 2.0, 10.0
_PASSAGE_TOKENS, _PASSAGES, _LEAST_PASSAGES = 64, 256, 16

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
@click.option(
    "--windows",
    type=click.IntRange(min=2),
    help=f"The most to score.  [default: {_WINDOWS}, or {_SEARCHED_WINDOWS} with --search]",
)
@click.option(
    "--scored",
    type=click.IntRange(min=1),
    help="Tokens scored at the end of each window.  "
    "[default: all, or with --search the last half, up to 1024]",
)
@backend_option
@placement_options
@setting_options
@search_options
@click.option(
    "--limit",
    type=Number(min=-100),
    help="Fail if perplexity rises by more percent, or more percent of an encoder's nearest "
    f"neighbours change.  [default: {_LIMIT:g}, or {_ENCODER_LIMIT:g}]",
)
@click.option("--picture", type=FILE, default="build/heads.png", help="Where the heat maps go.")
@click.option(
    "--brief", is_flag=True, help="Skip bfloat16's figures, the rows amplified and the picture."
)
@json_option
def evaluate(
    model: str,
    text: Path,
    context: int | None,
    windows: int | None,
    scored: int | None,
    backend: str,
    placement: Placement,
    config: Config | Plan,
    search: Search | None,
    limit: float | None,
    picture: Path,
    brief: bool,
    as_json: bool,
) -> None:
    """Measure how QI-Attn changes MODEL's predictions: perplexity, KL and top-1 agreement.

    With --search it scores what decoding would give, by default in windows of up to 8192 tokens.
    For a text encoder it compares the embeddings of 256 passages of 64 tokens.
    """
    with notice(LOADING):
        from qiattn.quality import evaluate as quality
        from qiattn.quality.picture import save_heat_maps
        from qiattn.quality.windows import cut_windows, read_corpus
        from qiattn.torch.huggingface.language_model import LanguageModel

    where = describe_placement(placement)
    corpus = read_corpus(text)
    if not brief:
        check_writable(picture)
    with opened_backend(backend) as opened:
        loaded = LanguageModel(model, placement, may_be_encoder=True)
        if loaded.is_encoder:
            if search or scored:
                raise InputError(f"{model} is a text encoder: leave out --search and --scored")
            context = context or min(_PASSAGE_TOKENS, loaded.context or _PASSAGE_TOKENS)
            ids = cut_windows(loaded, corpus, context, windows or _PASSAGES, _LEAST_PASSAGES)
            request = {"model": model, "backend": backend, "context": context} | where
            limit = _ENCODER_LIMIT if limit is None else limit
            _judge_encoder(loaded.model, ids, config, opened, limit, request, as_json=as_json)
            return
        limit = _LIMIT if limit is None else limit
        context = context or _default_context(loaded.context, search)
        # The last token is only predicted. A backend searches at every length.
        if search and not opened and context - 1 <= LONGEST_UNSEARCHED:
            raise InputError(
                f"the search reads a cache of up to {LONGEST_UNSEARCHED} tokens whole, so windows "
                f"of {context} would not measure it: give a longer --context, or leave out --search"
            )
        windows = windows or (_SEARCHED_WINDOWS if search else _WINDOWS)
        ids = cut_windows(loaded, corpus, context, windows, least=2)
        with progress(total=len(ids), unit="window") as bar:
            options: dict[str, Any] = {"search": search, "scored": scored, "brief": brief}
            found = quality.evaluate(loaded.model, ids, config, opened, bar.update, **options)
    result = found.comparison
    if not brief:
        save_heat_maps(found, f"{model}: perplexity {result}", picture)
    passed = 100 * result.change <= limit
    if as_json:
        request = {"model": model, "backend": backend, "context": context} | where
        figures = attrs.asdict(found)
        outcome = figures.pop("comparison") | figures | {"passed": passed}
        say(json.dumps(request | describe_setting(config, search) | outcome))
    else:
        say(
            f"Measured on the last {found.scored} tokens of {result.windows} windows of {context}, "
            f"on {in_words(**where)}"
        )
        say("\n".join(_summary(found, picture)))
    if not passed:
        raise QiattnError(f"perplexity changed by {result.change:+.2%}: the limit is {limit:g}%")


def _judge_encoder(
    model: Any,
    ids: Any,
    config: Config | Plan,
    backend: Backend | None,
    limit: float,
    request: dict[str, Any],
    *,
    as_json: bool,
) -> None:
    from qiattn.quality.encoders import compare

    with progress(total=len(ids), unit="passage") as bar:
        found = compare(model, ids, config, backend, bar.update)
    changed = 1 - found.same_neighbour
    passed = 100 * changed <= limit
    if as_json:
        say(
            json.dumps(
                request | describe_setting(config) | attrs.asdict(found) | {"passed": passed}
            )
        )
    else:
        say(
            f"A text encoder, measured on {len(ids)} passages of {ids.shape[1]} tokens\n"
            "Embeddings, against the unmodified model's\n"
            f"  cosine similarity       {found.cosine:.5f}, and {found.least_cosine:.5f} at least\n"
            f"  same nearest neighbour  {found.same_neighbour:.1%}\n"
            f"  tokens' states differ   {found.state_error:.2%}"
        )
    if not passed:
        raise QiattnError(f"{changed:.1%} of nearest neighbours changed: the limit is {limit:g}%")


def _summary(found: "Evaluation", picture: Path) -> Iterator[str]:
    result = found.comparison
    yield "Perplexity"
    yield f"  softmax  {result.baseline:8.3f}"
    yield f"  QI-Attn  {result.perplexity:8.3f}  {result}"
    yield "Next token, against the unmodified model"
    yield f"  QI-Attn   KL {found.kl:.5f} nats, top-1 agreement {found.top1:.1%}"
    if yardstick := found.bfloat16:
        yield (
            f"  bfloat16  KL {yardstick.kl:.5f} nats, top-1 agreement {yardstick.top1:.1%}"
            "  (a yardstick: what that type's rounding alone does)"
        )
    if found.fetched:
        yield (
            f"The search added a KL of {found.search_kl:.5f} nats, "
            f"and fetched {found.fetched_share:.1%} of the cache. By key/value head:"
        )
        for number, layer in enumerate(found.fetched):
            yield f"  layer {number:<3}" + "".join(f"{share:7.1%}" for share in layer)
    if shares := [share for layer in found.amplified for share in layer]:
        is_sample = found.counted_rows < found.scored
        sample = f", in a sample of {found.counted_rows} from each window" if is_sample else ""
        yield f"{sum(shares) / len(shares):.1%} of rows were amplified{sample}. By head: {picture}"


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
        written: dict[str, Any] = {"plan": str(output) if helps else None, "context": context}
        written["gain_shown"] = check.interval[1] < 0
        say(json.dumps(written | where | attrs.asdict(check)))
    elif helps:
        say(f"Calibrated on {in_words(**where)}")
        say(f"Perplexity, measured on {check.windows} held-out windows: {check}")
        advice = "Use it with --plan, or qiattn.Plan.load"
        if check.interval[1] >= 0:
            advice = "No gain is shown, as the interval includes 0: try more text or --windows"
        say(f"Wrote {output}. {advice}")
    if not helps:
        raise QiattnError(
            f"no plan was written, because held-out perplexity did not fall: {check}. Try more text"
        )


def _default_context(longest: int | None, search: Search | None = None) -> int:
    most = _LONGEST_SEARCHED_CONTEXT if search else _LONGEST_DEFAULT_CONTEXT
    return min(longest or most, most)

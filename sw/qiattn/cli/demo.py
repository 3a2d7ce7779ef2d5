"""``qiattn demo``: a pretrained model whose attention runs in the simulated core and engine."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import attrs
import click

from qiattn.backends import open_backend
from qiattn.cli.options import FILE, json_option
from qiattn.errors import DeviceError
from qiattn.files import check_writable
from qiattn.progress import LOADING, notice, say

if TYPE_CHECKING:
    from qiattn.demo.question import EngineReport
    from qiattn.demo.run import Report, Stage

_NEW_TOKENS = 24


@click.command()
@click.argument("model", default="HuggingFaceTB/SmolLM2-135M")
@click.option("--lanes", default=8, help="Logits a cycle.")
@click.option(
    "--picture",
    type=FILE,
    default="build/attention.png",
    help="Where to save the picture of one head.",
)
@click.option(
    "--context",
    type=click.IntRange(min=256),
    default=2048,
    help="The most tokens for the engine. The text's length and the model's limit may give fewer.",
)
@click.option(
    "--fetched-picture",
    type=FILE,
    default="build/fetched.png",
    help="Where to save the picture of the tokens that the engine fetched.",
)
@json_option
def demo(
    model: str, lanes: int, picture: Path, context: int, fetched_picture: Path, as_json: bool
) -> None:
    """Run MODEL through the simulated core and engine, checking both against their models."""
    check_writable(picture)
    check_writable(fetched_picture)
    with open_backend("rtl", lanes=lanes) as core, open_backend("model", lanes=lanes) as golden:
        with notice(LOADING):
            from qiattn.demo.question import ask, start_compiling
            from qiattn.demo.run import run_demo
            from qiattn.torch.huggingface.language_model import LanguageModel

        language_model = LanguageModel(model)
        # Not sooner, because the process cannot end while it compiles, and the name may be wrong.
        start_compiling()
        report = run_demo(language_model, core, golden, picture=picture, new_tokens=_NEW_TOKENS)
    if not as_json:
        _echo_above_progress(_describe(report, lanes))
    engine = ask(language_model, context=context, picture=fetched_picture)
    everything = attrs.asdict(report) | {"engine": attrs.asdict(engine)}
    say(json.dumps(everything) if as_json else _describe_engine(engine))

    checks = {
        "rows from the core": (report.rows_differing, report.rows_checked),
        "replies from the engine": (engine.replies_differing, engine.replies_checked),
    }
    if wrong := [f"{bad:,} of {total:,} {what}" for what, (bad, total) in checks.items() if bad]:
        raise DeviceError(f"{' and '.join(wrong)} differ from the fixed-point model")


def _echo_above_progress(text: str) -> None:
    """The notice that the engine is being compiled may still be on the terminal."""
    from tqdm import tqdm

    with tqdm.external_write_mode():
        say(text)


def _describe(report: "Report", lanes: int) -> str:
    def perplexity(stage: "Stage", value: float) -> str:
        change = value / report.softmax_perplexity - 1
        return f"{value:10.3f}  {change:+7.2%}  {stage.rows_amplified / stage.rows:14.1%}"

    def speed(stage: "Stage") -> str:
        rate = stage.logits / stage.cycles
        return f"{stage.rows:9,}  {stage.logits:11,}  {stage.cycles:10,}  {rate:12.2f}"

    return f"""
{report.model} on a text of {report.tokens} tokens, which ends:
  ...{report.text_ending}
Its continuation, with the default setting:
  {report.continuation.strip()}

Measured          perplexity   change  rows amplified
  softmax         {report.softmax_perplexity:10.3f}
  default         {perplexity(report.default, report.default_perplexity)}
  paper's setting {perplexity(report.paper, report.paper_perplexity)}

{f"Simulated, {lanes} lanes":<19}     rows       logits      cycles  logits/cycle
  default          {speed(report.default)}
  paper's setting  {speed(report.paper)}
  continuation     {speed(report.generation)}

Checked bit for bit against the fixed-point model: \
{report.rows_checked:,} rows, {report.rows_differing:,} differ.
One head's attention before and after: {report.picture}"""


def _describe_engine(report: "EngineReport") -> str:
    if (answer := report.answer) is None:
        return (
            f"\nSkipped the long context, as the engine cannot serve this model: {report.skipped}"
        )

    def cost(title: str, size: float, cycles: float) -> str:
        ms = cycles / answer.clock_mhz / 1e3
        return f"  {title:<42}{size:12,.0f}  {cycles:12,.0f}  {ms:8.2f}"

    dense = f"all 8-bit keys and values at {answer.memory_mb_s:,.0f} MB/s"
    fewer_bytes, speed = answer.dense_bytes / answer.bytes_read, answer.dense_cycles / answer.cycles
    return f"""
A context of {answer.context:,} tokens, which says at token {answer.fact_at:,}:
  {answer.fact}
{answer.steps} decode steps through the engine give the {"right" if answer.is_right else "wrong"} \
answer, and fetch {answer.fetched_share:.1%} of the cache:
  {answer.question}
  {answer.text}

{f"Simulated at {answer.clock_mhz:.3f} MHz, steps only":<44} bytes/token  cycles/token  ms/token
{cost("the engine", answer.bytes_read, answer.cycles)}
{cost(dense, answer.dense_bytes, answer.dense_cycles)}
  {"dense over the engine":<42}{fewer_bytes:11.2f}x  {speed:11.2f}x

Checked bit for bit against the fixed-point model: \
{report.replies_checked:,} replies, {report.replies_differing:,} differ.
The tokens that each layer fetched: {answer.picture}"""

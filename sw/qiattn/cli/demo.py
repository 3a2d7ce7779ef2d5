"""``qiattn demo``: a pretrained model with every attention row in the simulated core."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import attrs
import click

from qiattn.backends import open_backend
from qiattn.cli.options import FILE, json_option
from qiattn.errors import DeviceError
from qiattn.files import check_writable
from qiattn.progress import LOADING, notice

if TYPE_CHECKING:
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
@json_option
def demo(model: str, lanes: int, picture: Path, as_json: bool) -> None:
    """Run MODEL through the simulated core, checking every row against the fixed-point model."""
    check_writable(picture)
    with open_backend("rtl", lanes=lanes) as core, open_backend("model", lanes=lanes) as golden:
        with notice(LOADING):
            from qiattn.demo.run import run_demo

        report = run_demo(model, core, golden, picture=picture, new_tokens=_NEW_TOKENS)
    click.echo(json.dumps(attrs.asdict(report)) if as_json else _describe(report, lanes))
    if report.rows_differing:
        raise DeviceError(
            f"{report.rows_differing:,} of {report.rows_checked:,} rows from the core differ "
            "from the fixed-point model"
        )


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

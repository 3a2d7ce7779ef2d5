"""``qiattn verilog``: write the core or the engine as one Verilog file."""

import json
from pathlib import Path

import attrs
import click

from qiattn.cli.options import json_option, those_given
from qiattn.files import check_writable, write_text
from qiattn.geometry import Geometry
from qiattn.progress import notice


@click.command()
@click.option("--lanes", type=int, help="Logits a cycle: 1, 2, 4, 8 or 16.")
@click.option("--max-row", type=int, help="Logits in the longest row.")
@click.option("--engine", is_flag=True, help="Write the attention engine, qiattn_engine, instead.")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
    required=True,
    help="The file to write, or - for standard output.",
)
@json_option
def verilog(output: Path, engine: bool, as_json: bool, **sizes: int | None) -> None:
    """Write the core as Verilog, with the top module qiattn_core."""
    from qiattn_hw import verilog as of_core
    from qiattn_hw.engine import verilog as of_engine

    if engine and those_given(sizes):
        raise click.UsageError("--lanes and --max-row are the core's: the engine has one size")
    geometry = Geometry(**those_given(sizes))
    if to_file := str(output) != "-":
        check_writable(output)
    with notice(
        "Generating the engine" if engine else f"Generating the {geometry.lanes}-lane core"
    ):
        text = of_engine.generate() if engine else of_core.generate(geometry)
    if to_file:
        write_text(output, text)
    if as_json:
        where = {"file": str(output)} if to_file else {"verilog": text}
        what = {"top": of_engine.TOP} if engine else {"top": of_core.TOP} | attrs.asdict(geometry)
        click.echo(json.dumps(what | where))
    elif not to_file:
        click.echo(text, nl=False)

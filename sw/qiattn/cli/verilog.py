"""``qiattn verilog`` and ``qiattn package``: the gateware as one file, or as a folder."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
import click

from qiattn.cli.options import json_option, those_given
from qiattn.files import check_writable, write_text
from qiattn.geometry import Geometry
from qiattn.progress import notice, printable


def _build_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option(
            "--name", help="The top module's name, so that two builds can share a design."
        ),
        click.option("--softmax-only", is_flag=True, default=None, help="Leave out the steps."),
        click.option("--max-row", type=int, help="Logits in the longest row."),
        click.option("--lanes", type=int, help="Logits a cycle: 1, 2, 4, 8 or 16."),
    ):
        command = option(command)
    return command


@click.command()
@_build_options
@click.option("--engine", is_flag=True, help="Write the attention engine, qiattn_engine, instead.")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
    required=True,
    help="The file to write, or - for standard output.",
)
@json_option
def verilog(output: Path, engine: bool, name: str | None, as_json: bool, **sizes: Any) -> None:
    """Write the core as Verilog, with the top module qiattn_core."""
    from qiattn_hw import verilog as of_core
    from qiattn_hw.engine import verilog as of_engine

    if engine and those_given(sizes):
        raise click.UsageError(
            "--lanes, --max-row and --softmax-only are the core's: the engine has one size"
        )
    if name is None:
        name = of_engine.TOP if engine else of_core.TOP
    geometry = Geometry(**those_given(sizes))
    if to_file := str(output) != "-":
        check_writable(output)
    with notice(
        "Generating the engine" if engine else f"Generating the {geometry.lanes}-lane core"
    ):
        text = of_engine.generate(name) if engine else of_core.generate(geometry, name)
    if to_file:
        write_text(output, text)
    if as_json:
        where = {"file": str(output)} if to_file else {"verilog": text}
        what = {"top": name} | ({} if engine else attrs.asdict(geometry))
        click.echo(json.dumps(what | where))
    elif not to_file:
        click.echo(text, nl=False)


@click.command()
@_build_options
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    required=True,
    help="The folder to write.",
)
@click.option("--replace", is_flag=True, help="Overwrite files of the same names that differ.")
@json_option
def package(output: Path, name: str | None, replace: bool, as_json: bool, **sizes: Any) -> None:
    """Write the core as packaged IP: Verilog, a C header, a FuseSoC file and a testbench."""
    from qiattn_hw.verilog import TOP
    from qiattn_sim.package import write

    geometry, name = Geometry(**those_given(sizes)), TOP if name is None else name
    with notice(f"Packaging the {geometry.lanes}-lane core"):
        files = [str(path) for path in write(output, geometry, name, replace=replace)]
    if as_json:
        click.echo(json.dumps({"top": name, **attrs.asdict(geometry), "files": files}))
    else:
        click.echo("\n".join(map(printable, files)))

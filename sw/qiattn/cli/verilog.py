"""``qiattn verilog``: write the core as one Verilog file."""

from pathlib import Path

import click


@click.command()
@click.option("--lanes", type=int, help="Logits a cycle: 1, 2, 4, 8 or 16.")
@click.option("--max-row", type=int, help="Logits in the longest row.")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
    required=True,
    help="The file to write, or - for standard output.",
)
def verilog(output: Path, **sizes: int | None) -> None:
    """Write the core as Verilog, with the top module qiattn_core."""
    from qiattn.geometry import Geometry
    from qiattn_hw.verilog import generate

    text = generate(Geometry(**{name: size for name, size in sizes.items() if size is not None}))
    output.parent.mkdir(parents=True, exist_ok=True)
    with click.open_file(str(output), "w") as file:
        file.write(text)

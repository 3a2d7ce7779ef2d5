"""Run the proofs, and print a table of the results."""

import time
from pathlib import Path

import click

from qiattn.errors import QiattnError
from qiattn_hw.formal.model import build
from qiattn_hw.formal.plan import PROOFS
from qiattn_hw.formal.solver import decide

_BY_NAME = {proof.name: proof for proof in PROOFS}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(_BY_NAME)), metavar="[PROOF]...")
@click.option(
    "--folder",
    type=click.Path(file_okay=False, path_type=Path),
    default="build/formal",
    help="Where the circuits and the solver's logs go.",
)
@click.option("--timeout", type=click.IntRange(1), default=120, help="Seconds for each solver run.")
@click.option("--unbounded", is_flag=True, help="Try the bounded proofs without their bounds.")
def main(names: tuple[str, ...], folder: Path, timeout: int, unbounded: bool) -> None:
    """Prove the core's and the engine's handshakes: every proof, or those named."""
    folder.mkdir(parents=True, exist_ok=True)
    passed = []
    for name in names or _BY_NAME:
        proof, began = _BY_NAME[name], time.monotonic()
        try:
            model = build(proof)
            if unbounded:
                proof = proof._replace(bound=0)
            results = [*decide(model, folder / name, proof=proof, timeout_s=timeout)]
        except QiattnError as error:
            raise click.ClickException(str(error)) from error
        click.echo(f"{name} ({time.monotonic() - began:.1f} s)")
        for result in results:
            click.echo(f"  {result.name:<66} {result.verdict}")
            passed.append(result.passed)
    click.echo(f"{sum(passed)} of {len(passed)} claims and covers hold")
    raise SystemExit(not all(passed))


if __name__ == "__main__":
    main()

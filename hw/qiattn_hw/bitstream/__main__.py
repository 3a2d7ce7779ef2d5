"""Build the overlay, and say what clock it got."""

import signal
import time
from pathlib import Path

import click

from qiattn.board import design
from qiattn.errors import QiattnError
from qiattn_hw.bitstream.boards import BOARDS
from qiattn_hw.bitstream.build import build


@click.command(context_settings={"show_default": True})
@click.option("--board", type=click.Choice(BOARDS, case_sensitive=False), default=BOARDS[0])
@click.option(
    "--mhz",
    type=float,
    default=design.DEFAULT_CLOCK_MHZ,
    help="The clock. It is rounded down to one that the board can make.",
)
@click.option(
    "--folder",
    type=click.Path(file_okay=False, path_type=Path),
    default="build",
    help="Where the overlay, the reports and the Vivado project go.",
)
@click.option("--timeout", type=click.IntRange(1), default=7200, help="Seconds for Vivado.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def main(board: str, mhz: float, folder: Path, timeout: int, as_json: bool) -> None:
    """Build qiattn.bit and qiattn.hwh with Vivado. A build that fails timing leaves neither."""
    began = time.monotonic()

    def progress(stage: str) -> None:
        minutes, seconds = divmod(int(time.monotonic() - began), 60)
        click.echo(f"{minutes:3}:{seconds:02} {stage}", err=True)

    try:
        overlay = build(folder, board=board, mhz=mhz, timeout_s=timeout, progress=progress)
    except (QiattnError, OSError) as error:
        raise click.ClickException(str(error)) from error

    if as_json:
        click.echo(overlay.to_json())
        return
    click.echo(f"Built {folder / design.OVERLAY}.bit and .hwh for {board}.")
    click.echo(
        f"The clock is {overlay.clock_mhz:g} MHz ({mhz:g} asked for). Worst slack: "
        f"setup {overlay.setup_slack_ns:.3f} ns, hold {overlay.hold_slack_ns:.3f} ns."
    )


if __name__ == "__main__":
    # Vivado does not get our signals, so end as on Ctrl-C, which stops it. `nohup` still holds.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) is not signal.SIG_IGN:
            signal.signal(ending, signal.default_int_handler)
    main()

"""``qiattn report``: stored runs as one HTML page, with advice."""

import json
import math
from pathlib import Path

import click

from qiattn.cli.options import FILE, json_option
from qiattn.errors import InputError
from qiattn.files import check_writable, write_text
from qiattn.progress import progress, say


@click.command()
@click.argument("runs", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("-o", "--output", type=FILE, default="report.html", help="Where the page goes.")
@click.option("--quality", type=FILE, multiple=True, help="From eval --json. May be repeated.")
@click.option("--dollars-per-hour", default=1.0, help="The system's cost, to price monitoring.")
@json_option
def report(
    runs: tuple[Path, ...],
    output: Path,
    quality: tuple[Path, ...],
    dollars_per_hour: float,
    as_json: bool,
) -> None:
    """Show runs on one page, and advise on softmax, QI-Attn, the search or offload.

    RUNS are folders from bench, project or sweep, or folders of them, such as runs/.
    """
    if not 0 < dollars_per_hour < math.inf:
        raise InputError(f"--dollars-per-hour must be above 0, not {dollars_per_hour:g}")
    if output.suffix.lower() not in (".html", ".htm"):
        # A slip could otherwise replace a run's own file.
        raise InputError(f"the page's name must end in .html, and {output} does not")

    from qiattn.testbed.report.contents import Report
    from qiattn.testbed.report.loading import find_runs, load
    from qiattn.testbed.report.page import render
    from qiattn.testbed.report.quality import Quality

    folders, known = find_runs(runs), [Quality.load(path) for path in quality]
    check_writable(output)
    loaded = (each for folder in progress(folders, unit="run") for each in load(folder))
    found = Report.of(loaded, known, dollars_per_hour)
    write_text(output, render(found))
    if as_json:
        say(json.dumps({"page": str(output)} | found.as_json()))
    else:
        say(f"{found}\n\nWrote {output}")

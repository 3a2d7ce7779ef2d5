"""Wall time and peak memory of every command, on a small, a usual and a ten-times input.

Each runs in a new process: once, or five times if it is quick. Run it twice if the models are not
downloaded, or the simulator not compiled. NAMES chooses some of them. Exits with 1 if help is slow,
or if a cost grows faster than its input.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import click
import numpy as np

MOST_HELP_S = 0.3
#: For ten times the input. Some room is left for a shared machine's noise.
MOST_GROWTH = 13

_MODEL = "distilbert/distilgpt2"
_TIMEOUT_S = 1800


class Case(NamedTuple):
    """A command with ``{}`` for its size, and what makes its input in the current folder."""

    name: str
    command: str
    sizes: tuple[int, ...] = (0,)
    prepare: Callable[[int], object] = int


def _run(command: str) -> tuple[float, float]:
    """Seconds, and the peak megabytes of its largest process."""
    arguments = ["timeout", f"{_TIMEOUT_S}", sys.executable, "-m", "qiattn", *shlex.split(command)]
    with tempfile.TemporaryFile("w+") as printed:
        start = perf_counter()
        process = subprocess.Popen(arguments, stdout=printed, stderr=printed)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = perf_counter() - start, status
        printed.seek(0)
        # Calibration has done all its work by the time that it finds no gain.
        if status and "did not fall" not in (message := printed.read()):
            raise click.ClickException(f"qiattn {command} failed: {message[-500:]}")
    return seconds, usage.ru_maxrss / 1024


def _text(kilobytes: int) -> None:
    """The manual's paragraphs, in random order."""
    pages = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    paragraphs = [each for page in pages for each in page.read_text("utf-8").split("\n\n")]
    rng = np.random.default_rng(0)
    with Path("text.txt").open("w", encoding="utf-8") as file:
        while file.tell() < 1000 * kilobytes:
            file.write(paragraphs[rng.integers(len(paragraphs))] + "\n\n")


def _book(_: int) -> None:
    _text(200)


def _jets(count: int) -> None:
    rng = np.random.default_rng(0)
    particles = np.lib.format.open_memmap("jets.npy", "w+", np.float32, (count, 10, 4))
    particles[..., 0], particles[..., 3] = rng.exponential(40, (count, 10)), 211
    particles[..., 1:3] = rng.normal(0, 0.1, (count, 10, 2))
    np.save("labels.npy", rng.integers(2, size=count))


def _checkpoint(jets: int) -> None:
    _jets(100)
    _run(f"qvit train {_JETS} --seeds 1 --epochs 1 -o trained")
    _jets(max(jets, 1))


def _runs(count: int) -> None:
    _run("project tinyllama -o runs/0")
    for number in range(1, count):
        shutil.copytree("runs/0", f"runs/{number}")


def _study(points: int) -> None:
    Path("study.toml").write_text(f'measure = "mass"\ncontext = {list(range(100, 100 + points))}')


_JETS = "jets.npy --labels labels.npy"
_MANY = (1000, 10_000, 100_000)
_GENERATE = f"generate {_MODEL} 'The keeper of the light' --max-new-tokens {{}}"
_WINDOWS = f"{_MODEL} --text text.txt --context 64 --windows"
_SEARCHED = "HuggingFaceTB/SmolLM2-135M --text text.txt --search --brief --windows 2 --scored 64"
_ENCODER = "sentence-transformers/all-MiniLM-L6-v2 --text text.txt --limit 100"
_BENCH = f"bench {_MODEL} --prompt-tokens 32 --new-tokens 4 --requests {{}}"

CASES = [
    Case("--help", "--help"),
    Case("keygen", "keygen --key-file key"),
    Case("doctor", "doctor"),
    Case("demo", "demo"),
    Case("verilog: lanes", "verilog --lanes {} -o core.v", (1, 8, 16)),
    Case("verilog --engine", "verilog --engine -o engine.v"),
    Case("package: lanes", "package --lanes {} -o ip", (1, 8, 16)),
    Case("generate: tokens", _GENERATE, (4, 32, 320)),
    Case("generate on rtl: tokens", f"{_GENERATE} --backend rtl", (4, 32, 320)),
    Case("generate on rtl's engine: tokens", f"{_GENERATE} --backend rtl --search", (2, 4, 40)),
    Case("eval --search: tokens", f"eval {_SEARCHED} --context {{}}", (600, 800, 8000), _book),
    Case("eval of an encoder: passages", f"eval {_ENCODER} --windows {{}}", (8, 60, 600), _book),
    Case("eval: windows of 64", f"eval {_WINDOWS} {{}}", (4, 32, 320), _book),
    Case("eval: kB of text", f"eval {_WINDOWS} 32", (30, 3000, 30_000), _text),
    Case("calibrate: windows of 64", f"calibrate {_WINDOWS} {{}}", (8, 32, 320), _book),
    Case("bench: requests", _BENCH, (2, 20, 200)),
    Case("project: requests", "project tinyllama --requests {}", _MANY),
    Case("sweep: points", "sweep study.toml", (10, 500, 5000), _study),
    Case("report: projections", "report runs", (1, 9, 90), _runs),
    Case("norms: kB of text", f"norms {_MODEL} --text text.txt", (30, 3000, 30_000), _text),
    Case(
        "qvit train: jets",
        f"qvit train {_JETS} --seeds 1 --epochs 1",
        _MANY,
        _jets,
    ),
    Case(
        "qvit eval: jets",
        f"qvit eval trained/quantum-0.pt {_JETS}",
        _MANY,
        _checkpoint,
    ),
    Case("qvit qasm", "qvit qasm trained/quantum-0.pt --load 1,2,3,4,5,6,7,8", prepare=_checkpoint),
]


def _measure(case: Case, size: int) -> list[float]:
    def once() -> tuple[float, float]:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            case.prepare(size)
            return _run(case.command.format(size))

    first = once()
    return np.median([first, *(once() for _ in range(4 if first[0] < 1 else 0))], axis=0).tolist()


@click.command(help=__doc__)
@click.argument("names", nargs=-1)
def main(names: tuple[str, ...]) -> None:
    click.echo("| Command | Sizes | Small | Usual | Ten times |\n|---|---|---|---|---|")
    missed = False
    for case in CASES:
        if names and not case.name.startswith(names):
            continue
        costs = [_measure(case, size) for size in case.sizes]
        cells = [f"{seconds:.3g} s, {megabytes:,.0f} MB" for seconds, megabytes in costs]
        if len(costs) == 1:
            click.echo(f"| {case.name} | | | {cells[0]} | |")
            missed |= case.name == "--help" and costs[0][0] > MOST_HELP_S
        else:
            sizes = "; ".join(f"{size:,}" for size in case.sizes)
            click.echo(f"| {case.name} | {sizes} | {' | '.join(cells)} |")
            missed |= bool(np.divide(costs[2], costs[1]).max() > MOST_GROWTH)
    sys.exit(missed)


if __name__ == "__main__":
    main()

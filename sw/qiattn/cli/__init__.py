"""The ``qiattn`` command. Commands import torch and Amaranth only when they run."""

import atexit
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import click

from qiattn import __version__
from qiattn.cli import (
    bench,
    demo,
    doctor,
    generate,
    norms,
    project,
    quality,
    qvit,
    report,
    serve,
    sweep,
    verilog,
)
from qiattn.errors import QiattnError, needing
from qiattn.progress import printable

# The extra that each command needs, if any.
_EXTRAS = {
    "bench": "testbed",
    "calibrate": "quality",
    "demo": "demo",
    "eval": "quality",
    "generate": "torch",
    "norms": "norms",
    "package": "rtl",
    "project": "testbed",
    "qvit": "qvit",
    "report": "testbed",
    "sweep": "testbed",
    "verilog": "rtl",
}


@contextmanager
def _in_one_line() -> Iterator[None]:
    """Reports what the user can put right in one line, and leaves real faults their traceback."""
    try:
        yield
    except BrokenPipeError:
        raise  # click ends quietly on this one
    except (QiattnError, OSError) as error:
        raise click.ClickException(printable(str(error))) from error
    except click.UsageError as error:
        if type(error).show is not click.UsageError.show:
            raise  # a group without a command shows its help this way
        hint = f" (see {error.ctx.command_path} --help)" if error.ctx else ""
        raise click.UsageError(printable(error.format_message()) + hint) from error


class _Commands(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _in_one_line():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _in_one_line(), ExitStack() as ctx.obj:
            return super().invoke(ctx)


@click.group(
    cls=_Commands,
    commands=[
        bench.bench,
        project.project,
        demo.demo,
        doctor.doctor,
        generate.generate,
        norms.norms,
        qvit.qvit,
        quality.calibrate,
        quality.evaluate,
        report.report,
        serve.keygen,
        serve.serve,
        sweep.sweep,
        verilog.package,
        verilog.verilog,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(__version__, prog_name="qiattn")
@click.pass_context
def main(ctx: click.Context) -> None:
    """Run language models with QI-Attn, in PyTorch or through its FPGA core."""
    command = ctx.invoked_subcommand or ""
    ctx.obj.enter_context(needing(_EXTRAS.get(command), f"qiattn {command}"))
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # they would clutter a log


def run() -> None:
    """:func:`main`, as a process of its own."""
    # torch and transformers make a million objects that last. Searching them for garbage, as
    # they are imported and again at the end, would take a third of a short command's time.
    gc.set_threshold(100_000)
    atexit.register(_skip_last_collection)
    main(prog_name="qiattn")


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # it would report all its objects as leaked
        gc.freeze()

"""The ``qiattn`` command. Commands import torch and Amaranth only when they run."""

import os
import sys
from typing import Any

import click

from qiattn import __version__
from qiattn.cli import (
    bench,
    demo,
    doctor,
    generate,
    norms,
    quality,
    qvit,
    report,
    serve,
    sweep,
    verilog,
)
from qiattn.errors import QiattnError

# The extra that installs each optional package.
_EXTRAS = {
    "torch": "torch",
    "transformers": "torch",
    "numba": "torch",
    "amaranth": "rtl",
    "filelock": "rtl",
    "platformdirs": "rtl",
    "matplotlib": "quality",
    "scipy": "quality",
    "pandas": "testbed",
    "h5py": "qvit",
    "pyarrow": "qvit",
    "sklearn": "qvit",
    "jinja2": "testbed",
    "dask": "testbed",
    "distributed": "testbed",
}


class _OneLineErrors(click.Group):
    """Reports what the user can put right in one line, and leaves real faults their traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly on this one
        except (QiattnError, OSError) as error:
            raise click.ClickException(str(error)) from error
        except ModuleNotFoundError as error:
            package = (error.name or "").partition(".")[0]
            if package not in _EXTRAS:
                raise
            raise click.ClickException(
                f"this command needs {package}: in the qiattn checkout, run "
                f'pip install ".[{_EXTRAS[package]}]"'
            ) from error


@click.group(
    cls=_OneLineErrors,
    commands=[
        bench.bench,
        bench.project,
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
        verilog.verilog,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(__version__, prog_name="qiattn")
def main() -> None:
    """Run language models with QI-Attn, in PyTorch or through its FPGA core."""
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # they would clutter a log

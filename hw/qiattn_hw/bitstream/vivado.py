"""Finding Vivado, and running a script in it."""

import contextlib
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from qiattn.errors import MissingToolError, QiattnError

_STAGE = "qiattn: "
_POLL_S = 0.5


def find() -> Path:
    """The ``vivado`` on PATH."""
    if found := shutil.which("vivado"):
        return Path(found).absolute()
    raise MissingToolError(
        "Vivado is needed, and is not on PATH: install 2022.1 or 2024.1 with Zynq-7000 support, "
        "then source its settings64.sh"
    )


def run(
    vivado: Path, script: Path, *, log: Path, timeout_s: float, progress: Callable[[str], None]
) -> None:
    """Run ``script`` in its folder, and tell ``progress`` of each stage that it announces."""
    options = ["-mode", "batch", "-notrace", "-nojournal", "-nolog", "-source", script.name]
    deadline = time.monotonic() + timeout_s
    with log.open("w") as output, log.open(errors="replace") as printed:
        # In a process group of its own, because Vivado's runs are processes that outlive it.
        process = subprocess.Popen(
            [vivado, *options],
            cwd=script.parent,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            while process.returncode is None:
                if time.monotonic() > deadline:
                    raise QiattnError(f"Vivado did not finish in {timeout_s:g} s (log: {log})")
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_S)
                for line in printed.readlines():
                    if line.startswith(_STAGE):
                        progress(line.removeprefix(_STAGE).strip())
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if process.returncode:
            printed.seek(0)
            # The first error is the cause; later ones only say that a step failed.
            errors = (line.removeprefix("ERROR:") for line in printed if line.startswith("ERROR:"))
            cause = next(errors, f"Vivado ended with status {process.returncode}")
            raise QiattnError(f"{cause.strip()} (log: {log})")

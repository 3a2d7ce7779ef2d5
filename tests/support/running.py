"""Running the command in this process, and programs in others."""

import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

from click.testing import CliRunner

from qiattn.cli import main

ROOT = Path(__file__).parents[2]
#: `make test` creates this environment, which is like a PYNQ image's.
BOARD_PYTHON = ROOT / ".board/bin/python"


def invoke(*arguments, code=0):
    """What `qiattn` prints: parsed if it succeeds with --json, and with its errors if it fails."""
    result = CliRunner().invoke(main, [str(each) for each in arguments], catch_exceptions=False)
    assert result.exit_code == code, result.output
    if code:
        return result.output
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


def run(*command, cwd=ROOT, **environment):
    """A finished process."""
    return subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=500
    )


def output_of(*command, **options):
    """What a program prints. It must succeed."""
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@contextmanager
def serving(*command):
    """The address of a `qiattn serve` that this command starts, on a free port."""
    with subprocess.Popen([*command, "--port=0", "--json"], stdout=subprocess.PIPE) as server:
        try:
            yield json.loads(server.stdout.readline())["address"]
        finally:
            server.terminate()
        assert server.wait(timeout=30) == 0

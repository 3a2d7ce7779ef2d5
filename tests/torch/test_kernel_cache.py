"""Numba's cache on disk saves time, and is never a cause of failure."""

import shutil
import sys
from pathlib import Path

import pytest

import qiattn
from running import output_of

pytestmark = pytest.mark.slow
PROGRAM = """
import torch, qiattn.torch
print(qiattn.torch.qi_softmax(torch.zeros(1, 4))[0, 0].item())
"""


@pytest.fixture
def installed(tmp_path):
    """A copy of the package, with nothing compiled."""
    ignored = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(Path(qiattn.__file__).parent, tmp_path / "qiattn", ignore=ignored)


def probability(installed, **environment):
    return float(output_of(sys.executable, "-c", PROGRAM, cwd=installed.parent, **environment))


def test_a_truncated_cache_is_rebuilt_and_so_is_one_whose_sources_changed(installed):
    assert probability(installed) == 0.25
    for pattern in ("*.nbc", "*.nbi"):
        (path,) = installed.rglob(pattern)
        path.write_bytes(half := path.read_bytes()[: path.stat().st_size // 2])
        assert probability(installed) == 0.25
        assert path.stat().st_size > 1.5 * len(half)

    source = installed / "torch/kernels/closed_form.py"
    source.write_text(source.read_text().replace("return weight * c,", "return weight * c + 1,"))
    assert probability(installed) == 1


def test_it_runs_with_nowhere_to_write(installed):
    # A file in the place of each folder stops even root from writing there.
    for folder in [installed, *filter(Path.is_dir, installed.rglob("*"))]:
        (folder / "__pycache__").touch()
    nowhere = str(installed / "__init__.py" / "home")
    places = {"HOME": nowhere, "XDG_CACHE_HOME": nowhere, "NUMBA_CACHE_DIR": nowhere}
    assert probability(installed, **places) == 0.25
    assert not list(installed.rglob("*.nbi"))

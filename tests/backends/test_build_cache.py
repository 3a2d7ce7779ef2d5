"""The compiled core and firmware are built again when they must be, and only then."""

import os
import shutil
import sys
import time

import pytest

from qiattn_sim.cache import Built, cached
from running import ROOT, output_of

DAMAGE = {
    "cut short": lambda content: content[: len(content) // 2],
    "emptied": lambda content: b"",
    "one bit": lambda content: content[:-3] + bytes([content[-3] ^ 1]) + content[-2:],
}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("QIATTN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


class Copier:
    """A build whose product is a copy of its one source."""

    def __init__(self, source):
        self.source, self.builds = source, 0
        source.write_text("first")

    def __call__(self, folder):
        self.builds += 1
        shutil.copy(self.source, folder / "copy")
        return Built(folder / "copy", [self.source])


@pytest.fixture
def copier(tmp_path):
    return Copier(tmp_path / "source")


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("suffix", [".txt", ".json"], ids=["result", "record"])
def test_a_damaged_file_is_built_again(cache, copier, suffix, damage):
    cached("copy.txt", (), copier)
    (path,) = cache.glob(f"*{suffix}")
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    for _ in range(2):
        assert cached("copy.txt", (), copier).read_text() == "first"
    assert copier.builds == 2


def test_a_source_that_is_saved_during_the_build_is_not_missed(copier):
    def build_and_edit(folder):
        built = copier(folder)
        copier.source.write_text("second")
        os.utime(copier.source, (time.time(),) * 2)  # the file system's own clock is coarse
        return built

    assert cached("copy.txt", (), build_and_edit).read_text() == "first"
    assert cached("copy.txt", (), copier).read_text() == "second"


class Checkout:
    """A copy of the sources, to edit and to run. A folder's name may have anything in it."""

    def __init__(self, tmp_path):
        self.root = tmp_path / "Ann's $checkout #2"
        for folder in ("sw", "hw", "sim", "rtos"):
            ignored = shutil.ignore_patterns("__pycache__")
            shutil.copytree(ROOT / folder, self.root / folder, ignore=ignored)

    def run(self, program):
        path = os.pathsep.join(str(self.root / folder) for folder in ("sw", "hw", "sim"))
        return output_of(sys.executable, "-B", "-c", program, PYTHONPATH=path).strip()

    def append(self, name, line):
        path = self.root / name
        path.parent.mkdir(exist_ok=True)
        with path.open("a") as file:
            print(line, file=file)


def times_written(cache, pattern):
    return {path: path.stat().st_mtime_ns for path in cache.glob(pattern)}


def cut_short(cache, pattern):
    (path,) = cache.glob(pattern)
    path.write_bytes(DAMAGE["cut short"](path.read_bytes()))


def test_the_core_follows_its_sources_to_a_new_folder_and_outlives_damage(tmp_path, cache):
    checkout = Checkout(tmp_path)
    read_id = (
        "from qiattn import geometry, registers; from qiattn_sim.core import SimulatedCore;"
        "print(SimulatedCore(geometry.Geometry(lanes=1, max_row=8)).read(registers.ID.offset))"
    )
    registers = checkout.root / "sw/qiattn/registers.py"
    moved_id = "\nfrom qiattn.moved.identity import CORE_ID\n_FORMER_ID ="
    registers.write_text(registers.read_text().replace("\nCORE_ID =", moved_id))
    checkout.append("sw/qiattn/moved/identity.py", "CORE_ID = 1")
    assert checkout.run(read_id) == "1"

    everything, libraries = times_written(cache, "*"), times_written(cache, "*.so")
    checkout.append("hw/qiattn_hw/synth.py", "# The Verilog is not made from this file.")
    assert checkout.run(read_id) == "1"
    assert times_written(cache, "*") == everything
    checkout.append("hw/qiattn_hw/core.py", "# This leaves the Verilog as it was.")
    assert checkout.run(read_id) == "1"
    assert times_written(cache, "*.so") == libraries

    cut_short(cache, "*.so")
    assert checkout.run(read_id) == "1"
    checkout.append("sw/qiattn/moved/identity.py", "CORE_ID = 2")
    assert checkout.run(read_id) == "2"


def test_the_firmware_follows_a_header_in_a_new_folder_and_outlives_damage(tmp_path, cache):
    checkout = Checkout(tmp_path)
    read_mark = (
        "import ctypes; from qiattn_sim.rtos.build import library;"
        "print(ctypes.c_int.in_dll(ctypes.CDLL(str(library())), 'mark').value)"
    )
    checkout.append("rtos/moved/mark.h", "#define MARK 1")
    checkout.append("rtos/host/board.c", '#include "../moved/mark.h"\nAPI int mark = MARK;')
    assert checkout.run(read_mark) == "1"
    everything = times_written(cache, "*")
    assert checkout.run(read_mark) == "1"
    assert times_written(cache, "*") == everything

    cut_short(cache, "*.so")
    assert checkout.run(read_mark) == "1"
    checkout.append("rtos/moved/mark.h", "#undef MARK\n#define MARK 2")
    assert checkout.run(read_mark) == "2"

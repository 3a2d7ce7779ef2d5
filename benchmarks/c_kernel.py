"""The C kernel as the core's CPU baseline: instructions on QEMU's Zynq, and this machine's rate.

Logits are normal with a deviation of 3. Rows of one length differ in whether they take a step, so
each line gives the share that did. The A9's rate is an estimate, at one instruction in each cycle.
"""

import ctypes
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import qiattn
from qiattn import Config, tile
from qiattn.board.design import CLOCK_MHZ, LANES
from qiattn.diagnostics.speed import time_calls
from qiattn.errors import DeviceError
from qiattn.geometry import LONGEST_ROW, Geometry
from qiattn.latency import tile_cycles
from qiattn.rtos.headers import write_headers
from qiattn.settings import quantise
from qiattn_hw import tools
from qiattn_sim import qemu

A9_HZ = 650e6
CORE_HZ = 1e6 * CLOCK_MHZ
TILE_LOGITS = 1 << 18
LENGTHS = (16, 128, 1024, LONGEST_ROW)
CONFIGS = {
    "r = 0": Config(iterations=0),
    "default": Config(),
    "every row steps": Config.paper(oracle="relative"),
}


def host_kernel(folder: Path) -> Callable[[np.ndarray, np.ndarray], None]:
    """The kernel, compiled for this machine, as a function of a request and room for its reply."""
    write_headers(folder)
    library = folder / "kernel.so"
    command = ["gcc", "-std=c11", "-O2", "-shared", "-fPIC", "-I", folder, qemu.KERNEL]
    tools.run([*command, "-o", library], timeout_s=120)
    function = ctypes.CDLL(str(library)).qi_kernel_tile
    words = np.ctypeslib.ndpointer(np.uint16)
    function.argtypes = words, words, ctypes.c_uint32, words

    def run(request: np.ndarray, reply: np.ndarray) -> None:
        if function(request, request[tile.HEADER_WORDS :], len(reply), reply):
            raise DeviceError("the kernel refused the tile")

    return run


def measure(kernel: Callable[[np.ndarray, np.ndarray], None], length: int, config: Config) -> str:
    """The figures of one line of the table."""
    shape = TILE_LOGITS // length, length
    rows = (3 * np.random.default_rng(0).standard_normal(shape)).astype(np.float16)
    lengths, settings = np.full(len(rows), length), quantise(config)
    request = tile.pack(rows, lengths, settings, LANES)
    (answer,) = qemu.run_kernel([request])
    reply = np.empty_like(answer.reply)
    host = time_calls(lambda _: kernel(request, reply), *shape).logits_per_s
    with qiattn.open_backend("model") as backend:
        model = time_calls(partial(backend.run, config=config), *shape).logits_per_s
        expected = backend.run(rows, config)
    for words in (answer.reply, reply):
        if not np.array_equal(tile.unpack(words, lengths, LANES)[0], expected):
            raise DeviceError("the kernel differs from the model")

    stepped = np.mean(tile.unpack(reply, lengths, LANES)[1]["steps"] != 0)
    per_logit = answer.instructions / rows.size
    a9 = A9_HZ / per_logit
    core = CORE_HZ * rows.size / tile_cycles(lengths, settings.steps, Geometry(lanes=LANES))
    return (
        f"{stepped:.0%} | {per_logit:.1f} | {a9 / 1e6:.1f} | {core / 1e6:.0f}"
        f" | {core / a9:.0f} | {host / 1e6:.0f} | {model / 1e6:.0f}"
    )


def main() -> None:
    print("Rates are in millions of logits a second.\n")
    print(
        "| Row | Settings | Rows that step | Instructions per logit | A9, estimated "
        "| Core, by formula | Core / A9 | Host C, measured | Host `model`, measured |"
    )
    print("|---" * 9 + "|")
    with tempfile.TemporaryDirectory() as name:
        kernel = host_kernel(Path(name))
        for length in LENGTHS:
            for label, config in CONFIGS.items():
                print(f"| {length:,} | {label} | {measure(kernel, length, config)} |", flush=True)


if __name__ == "__main__":
    main()

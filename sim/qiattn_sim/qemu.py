"""The C kernel, bare-metal on QEMU's Zynq. It is built from a checkout's sources.

A file of packets holds, for each, a 64-bit count and that many words. A file of answers holds,
for each request, a 32-bit fault, a 32-bit count of timer ticks, and the room for its reply.
"""

import struct
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qiattn.board.design import LANES
from qiattn.errors import DeviceError, InputError, MissingToolError
from qiattn.kinds.rows import reply_words_for
from qiattn.rtos.headers import write_headers
from qiattn.tile import HEADER_WORDS, Fault
from qiattn_hw import tools

_CHECKOUT = Path(__file__).parents[2]
_HARNESS = _CHECKOUT / "rtos/qemu"
KERNEL = _CHECKOUT / "hw/hls/qiattn_kernel.c"
WARNINGS = ("-Wall", "-Wextra", "-Wconversion", "-Werror")
ARM_GCC = ("arm-none-eabi-gcc", "-mcpu=cortex-a9", "-marm", "-mfloat-abi=soft", "-O2", "-std=c11")
#: The program to run comes next.
QEMU = (
    *("qemu-system-arm", "-M", "xilinx-zynq-a9", "-m", "128M", "-icount", "shift=0"),
    *("-display", "none", "-serial", "null", "-monitor", "none", "-nic", "none"),
    *("-semihosting", "-kernel"),
)

_REQUESTS_AT, _ROOM_BYTES = 16 << 20, 48 << 20
#: With ``-icount shift=0`` an instruction takes 1 ns, and the global timer ticks every 10 ns.
_INSTRUCTIONS_PER_TICK = 10
_CALIBRATION_INSTRUCTIONS = 100_000
_ANSWER = struct.Struct("<II")
_TIMEOUT_S = 120


class Answer(NamedTuple):
    """What the kernel made of one request, and its instructions, to within 10."""

    fault: Fault
    reply: np.ndarray
    instructions: int


def encode_packets(packets: Iterable[np.ndarray]) -> bytes:
    """A file of packets."""
    return b"".join(struct.pack("<Q", len(words)) + words.tobytes() for words in packets)


def decode_answers(data: bytes, requests: Iterable[np.ndarray]) -> list[Answer]:
    """The answers to these requests."""
    answers, at = [], 0
    for request in requests:
        fault, ticks = _ANSWER.unpack_from(data, at)
        reply = np.frombuffer(data, "<u2", reply_words_for(request), at + _ANSWER.size)
        answers.append(Answer(Fault(fault), reply, ticks * _INSTRUCTIONS_PER_TICK))
        at += _ANSWER.size + reply.nbytes
    return answers


def run_kernel(requests: Sequence[np.ndarray]) -> list[Answer]:
    """Build the kernel for the Cortex-A9 and run it on each request, in one boot."""
    if any(len(request) < HEADER_WORDS or len(request) % LANES for request in requests):
        raise InputError(f"a request must be a header followed by whole beats of {LANES} words")
    packets = encode_packets([*requests, np.empty(0, np.uint16)])  # an empty one ends the run
    if len(packets) > _ROOM_BYTES:
        raise InputError(f"the requests of one run must fit in {_ROOM_BYTES >> 20} MiB")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _build(folder)
        (folder / "requests.bin").write_bytes(packets)
        loader = f"loader,file=requests.bin,addr={_REQUESTS_AT},force-raw=on"
        command = [*QEMU, "kernel.elf", "-device", loader]
        tools.run(command, cwd=folder, timeout_s=_TIMEOUT_S)
        data = (folder / "answers.bin").read_bytes()
    counted = _ANSWER.unpack_from(data)[1] * _INSTRUCTIONS_PER_TICK
    if abs(counted - _CALIBRATION_INSTRUCTIONS) > 2 * _INSTRUCTIONS_PER_TICK:
        raise DeviceError(f"QEMU counted {_CALIBRATION_INSTRUCTIONS} instructions as {counted}")
    return decode_answers(data[_ANSWER.size :], requests)


def _build(folder: Path) -> None:
    if not KERNEL.exists():
        raise MissingToolError("the C kernel's sources are needed: run from a qiattn checkout")
    write_headers(folder)
    command: list[str | Path] = [*ARM_GCC, *WARNINGS, "-I.", "-I", KERNEL.parent]
    command += [f"-DCALIBRATION_INSTRUCTIONS={_CALIBRATION_INSTRUCTIONS}", "-nostartfiles"]
    command += [
        f"-Wl,--defsym=requests={_REQUESTS_AT},--defsym=answers={_REQUESTS_AT + _ROOM_BYTES}"
    ]
    command += ["-T", _HARNESS / "link.ld", _HARNESS / "start.S", _HARNESS / "main.c", KERNEL]
    tools.run([*command, "-o", "kernel.elf"], cwd=folder, timeout_s=_TIMEOUT_S)

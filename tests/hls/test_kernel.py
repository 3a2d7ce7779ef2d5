"""The C kernel on this machine, on QEMU's Zynq and behind its HLS top, against model and RTL."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from qiattn import Config, InputError, tile
from qiattn.board.design import DEFAULT_CLOCK_MHZ, LANES
from qiattn.diagnostics.stimulus import random_rows
from qiattn.geometry import LONGEST_ROW, Geometry
from qiattn.rtos.headers import write_headers
from qiattn.settings import Settings, StopRule, quantise
from qiattn.tile import HEADER_WORDS, Fault
from qiattn_hw import tools
from qiattn_sim import qemu
from qiattn_sim.core import SimulatedCore

HERE = Path(__file__).parent
SOURCES = qemu.KERNEL.parent
vectors = runpy.run_path(SOURCES / "vectors.py")
case, random_cases, write_cases = (vectors[n] for n in ("case", "random_cases", "write_cases"))


def every_pattern():
    """Each binary16 pattern beside 0, and beside a close neighbour."""
    bits = np.arange(1 << 16, dtype=np.uint16)
    for other in (np.zeros_like(bits), bits ^ 3):
        rows = np.stack([bits, other], axis=1).view(np.float16)
        yield case(rows, np.full(len(rows), 2), quantise(Config.paper(iterations=1)))


def odd_headers():
    """Fields at their extremes, which no Config gives but anyone can send."""
    rng = np.random.default_rng(1)
    for _ in range(100):
        tops = {name: (1 << tile.HEADER[name].width) - 1 for name in Settings._fields}
        tops["rule"] = max(StopRule)
        fields = {n: int(rng.choice([0, top, rng.integers(top + 1)])) for n, top in tops.items()}
        lengths = rng.integers(1, 50, 20)
        yield case(random_rows(rng, lengths), lengths, Settings(**fields))


def dirty_padding():
    request, reply = case(np.float16([[1, 2, 3, 4, 5]]), np.array([5]), quantise(Config()))
    request[HEADER_WORDS + 1 : HEADER_WORDS + LANES] = 0xFFFF
    request[-3:] = np.float16([np.nan, 100, np.inf]).view(np.uint16)
    return request, reply


@pytest.fixture(scope="module")
def good():
    return [*random_cases(400, seed=2), *every_pattern(), *odd_headers(), dirty_padding()]


@pytest.fixture(scope="module")
def damaged():
    """Damaged requests, with the replies of the RTL."""
    lengths = np.array([5, 1, 8])
    rows = random_rows(np.random.default_rng(3), lengths)
    whole = tile.pack(rows, lengths, quantise(Config()), LANES)
    variants = [whole]
    for name in ("magic", "version", "kind", "rows", "lanes", "rule"):
        for bit in (0, 1):
            word, place = divmod(tile.HEADER[name].offset + bit, 16)
            variants.append(whole.copy())
            variants[-1][word] ^= 1 << place
    for word in (tile.HEADER["rows"].offset // 16, HEADER_WORDS, len(whole) - 3 * LANES):
        for value in (0, 4, 9, LONGEST_ROW, LONGEST_ROW + 1, 0xFFFF):
            variants.append(whole.copy())
            variants[-1][word] = value
    longer = [np.pad(variant, (0, 2 * LANES)) for variant in variants]
    requests = [words[:end] for words in longer for end in range(LANES, len(words) + 1, LANES)]

    core, cases = SimulatedCore(Geometry(lanes=LANES)), []
    for request in requests:
        core.send(request)
        core.receive(2 * len(request))
        core.run(10_000)
        assert core.ended
        assert not core.sending
        cases.append((request, core.received.copy()))
    assert {fault_of(reply) for _, reply in cases} == set(Fault) - {Fault.ABORTED}
    return cases


def fault_of(reply):
    return tile.STATUS.decode(int(reply[-LANES]))["fault"]


@pytest.fixture(scope="module")
def headers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    write_headers(folder)
    return folder


@pytest.fixture(scope="module")
def run_sanitized(headers):
    command = ["gcc", "-std=c11", "-O2", *qemu.WARNINGS, "-I", headers, "-I", SOURCES]
    command += ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    tools.run([*command, qemu.KERNEL, HERE / "driver.c", "-o", headers / "driver"], timeout_s=120)

    def run(requests):
        packets = qemu.encode_packets(requests)
        data = subprocess.check_output([headers / "driver"], input=packets, timeout=120)
        return qemu.decode_answers(data, requests)

    return run


@pytest.mark.parametrize("machine", ["host", "qemu"])
def test_replies_and_faults_are_the_cores(machine, run_sanitized, good, damaged):
    cases = [pair for pair in damaged + good if len(pair[0]) >= HEADER_WORDS]
    run = qemu.run_kernel if machine == "qemu" else run_sanitized
    answers = run([request for request, _ in cases])
    for index, (answer, (_, reply)) in enumerate(zip(answers, cases, strict=True)):
        assert answer.fault == fault_of(reply), index
        assert answer.fault or np.array_equal(answer.reply, reply), index


def test_part_of_a_beat_is_a_fault(run_sanitized):
    request, _ = dirty_padding()
    requests = [request[:end] for end in range(HEADER_WORDS, len(request))]
    faults = [answer.fault for answer in run_sanitized([*requests, np.pad(request, (0, 1))])]
    assert faults == [Fault.EARLY_END] * len(requests) + [Fault.MISSING_END]
    with pytest.raises(InputError, match="whole beats"):
        qemu.run_kernel([request[:-1]])


def test_arm_build_needs_little(headers):
    command = [*qemu.ARM_GCC, "-I.", "-fstack-usage", "-c", qemu.KERNEL, "-o", "arm.o"]
    tools.run(command, cwd=headers, timeout_s=120)
    frames = [line.split("\t")[1:] for line in (headers / "arm.su").read_text().splitlines()]
    assert {kind for _, kind in frames} == {"static"}
    assert sum(int(size) for size, _ in frames) < 1024
    needed = tools.run(["arm-none-eabi-nm", "-uj", headers / "arm.o"], timeout_s=60).split()
    assert set(needed) <= {"memcpy", "memset", "__aeabi_uidiv", "__aeabi_uidivmod"}


def make(build, path):
    return subprocess.run(
        [shutil.which("make"), "-C", SOURCES, f"BUILD={build}"],
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
        timeout=120,
    )


def test_make_says_at_once_that_vitis_is_missing(tmp_path):
    done = make(tmp_path / "build", str(tmp_path))
    assert done.returncode
    assert "Vitis HLS is needed" in done.stderr
    assert not (tmp_path / "build").exists()


@pytest.fixture(scope="module")
def flow(tmp_path_factory):
    """The build folder after the Makefile and the Tcl script have run on a stand-in for Vitis."""
    build = tmp_path_factory.mktemp("hls")
    folders = [HERE / "vitis", Path(sys.executable).parent, *os.get_exec_path()]
    done = make(build, os.pathsep.join(map(str, folders)))
    assert done.returncode == 0, done.stderr
    assert "64 tiles match" in done.stdout
    return build


def test_script_exports_for_the_board(flow):
    chosen = (flow / "qiattn_top.zip").read_text().splitlines()
    assert {"set_top qiattn_top", "set_part xc7z020clg400-1"} <= set(chosen)
    assert f"create_clock -period {DEFAULT_CLOCK_MHZ}MHz" in chosen


def simulate(flow, cases):
    command = [flow / "csim", *write_cases(flow, cases)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_streams_carry_the_cores_replies_and_faults(flow, good, damaged):
    done = simulate(flow, damaged + good)
    assert (done.returncode, done.stdout) == (0, f"{len(damaged + good)} tiles match\n")


def test_testbench_notices_a_wrong_bit(flow):
    request, reply = dirty_padding()
    reply[0] ^= 1
    done = simulate(flow, [dirty_padding(), (request, reply)])
    assert (done.returncode, done.stdout) == (1, "tile 1 differs\n")

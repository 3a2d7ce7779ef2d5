"""The stand-in for the kernel, against a trace from the real one."""

from pathlib import Path

from qiattn.rtos.headers import write_headers
from qiattn_hw import tools
from qiattn_sim.rtos.build import ROOT, STRICT

# What kernel_rules.c printed on version 3.00.07 of the kernel, with its default settings and its
# ARMv7-A port moved to QEMU's Zynq. If the program changes, record this again on the real kernel.
REAL_TRACE = """\
-- a higher priority pre-empts at once
h runs
h runs
tk_wup_tsk(helper) = 0
-- equals take no turns, and a pre-empted task keeps its place
a begins
h runs
a ends
b begins
h runs
b ends
l runs
-- disabling does not nest, and wake-ups queue
tk_dis_dsp() = 0
tk_dis_dsp() = 0
tk_slp_tsk(1) = -25
tk_slp_tsk(TMO_POL) = -25
h runs
h runs
h runs
tk_ena_dsp() = 0
tk_ena_dsp() = 0
-- a task woken by a handler runs after it
tk_def_int(LINE, &(T_DINT){.intatr = TA_HLNG, .inthdr = (FP)handler}) = 0
tk_wup_tsk(helper) = 0
tk_wup_tsk(interrupted) = 0
tk_wup_tsk(0) = -18
tk_slp_tsk(TMO_POL) = -25
tk_dis_dsp() = -25
tk_ena_dsp() = -25
h runs
-- handlers run while dispatching is disabled
tk_wup_tsk(helper) = 0
tk_wup_tsk(interrupted) = 0
tk_wup_tsk(0) = -18
tk_slp_tsk(TMO_POL) = -25
tk_dis_dsp() = -25
tk_ena_dsp() = -25
enabling
h runs
-- the interrupted task's own wake-ups have queued
tk_slp_tsk(TMO_FEVR) = 0
tk_slp_tsk(TMO_POL) = 0
tk_slp_tsk(TMO_POL) = -50
-- a timeout ends on a tick, a whole period late at least
1 ms, from 0 ms after a tick = -50 in 20 ms
10 ms, from 0 ms after a tick = -50 in 20 ms
11 ms, from 0 ms after a tick = -50 in 30 ms
1 ms, from 7 ms after a tick = -50 in 13 ms
10 ms, from 7 ms after a tick = -50 in 13 ms
-- on one tick, the shorter timeout ends first, and then the older
z times out
y times out
x times out
-- errors
tk_wup_tsk(dormant) = -41
tk_del_tsk(dormant) = 0
tk_del_tsk(dormant) = -42
tk_sta_tsk(dormant, 0) = -42
tk_wup_tsk(dormant) = -42
tk_sta_tsk(helper, 0) = -41
tk_del_tsk(helper) = -41
tk_wup_tsk(director) = -41
tk_wup_tsk(0) = -41
tk_wup_tsk(-1) = -18
tk_wup_tsk(32) = -42
tk_wup_tsk(33) = -18
tk_slp_tsk(-2) = -17
tk_def_int(5000, NULL) = -17
try_to_create(0, 0, STACK_BYTES) = -17
try_to_create(0, 33, STACK_BYTES) = -17
try_to_create(0, HIGH, 64) = -17
try_to_create(0x80, HIGH, STACK_BYTES) = -11
23 more tasks, then -34
"""


def test_the_stand_in_keeps_the_real_kernels_rules(tmp_path):
    host, program = ROOT / "rtos/host", tmp_path / "rules"
    sources = [Path(__file__).with_name("kernel_rules.c"), host / "kernel.c"]
    command = ["gcc", "-std=gnu11", "-O2", *STRICT, "-DSTAND_IN", "-I", host, *sources]
    write_headers(tmp_path)
    tools.run([*command, "-I", tmp_path, "-o", program], timeout_s=120)
    # AddressSanitizer warns once, under its process number, that it sees swapcontext.
    lines = tools.run([program], timeout_s=60).splitlines()
    trace = [line for line in lines if "makecontext/swapcontext" not in line]
    assert trace == REAL_TRACE.splitlines()

import sys

from qiattn_sim.qemu import ARM_GCC, QEMU
from running import output_of, run


def test_the_tasks_under_the_sanitisers_with_warnings_as_errors():
    runtime = run("cc", "-print-file-name=libasan.so").stdout.strip()
    done = run(
        *(sys.executable, "-m", "pytest", "-qx", "--capture=sys"),
        *(f"tests/rtos/test_{name}.py" for name in ("tasks", "steps", "second_kind")),
        QIATTN_SANITISE="1",
        LD_PRELOAD=runtime,
        ASAN_OPTIONS="detect_leaks=0",  # Python's own
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_library_for_the_cortex_a9_needs_only_the_kernel(tmp_path):
    done = run("make", "-f", "rtos/library.mk", "KERNEL_INCLUDE=rtos/host", f"OUT={tmp_path}")
    assert done.returncode == 0, done.stderr
    linked = tmp_path / "all.o"
    run("arm-none-eabi-ld", "-r", "--whole-archive", tmp_path / "libqiattn.a", "-o", linked)
    needed = set(run("arm-none-eabi-nm", "-uj", linked).stdout.split())
    assert "tk_wup_tsk" in needed
    # So: no heap, and no floating point.
    allowed = {"SetIntMode", "EnableInt", "EndOfInt", "memcpy", "memset"}
    allowed |= {f"__aeabi_{name}" for name in ("uidiv", "uidivmod", "ldivmod", "uldivmod")}
    assert {name for name in needed if not name.startswith("tk_")} <= allowed


def test_make_rtos_asks_for_the_kernel():
    done = run("make", "-f", "rtos/library.mk")
    assert done.returncode != 0
    assert "KERNEL_INCLUDE=" in done.stderr


def test_the_board_file_reads_the_global_timers_prescaler(tmp_path):
    sources = ["rtos/qemu/start.S", "rtos/board/zynq.c", "tests/rtos/prescaler.c"]
    flags = ["-Irtos/include", "-Irtos/host", "-nostartfiles", "-Trtos/qemu/link.ld"]
    flags += ["-ffunction-sections", "-Wl,--gc-sections"]  # so that it needs no kernel
    output_of(*ARM_GCC, *flags, *sources, "-o", tmp_path / "prescaler.elf")
    output_of(*QEMU, tmp_path / "prescaler.elf")

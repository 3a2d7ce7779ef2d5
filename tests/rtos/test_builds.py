import sys

from running import run


def test_the_tasks_under_the_sanitisers_with_warnings_as_errors():
    runtime = run("cc", "-print-file-name=libasan.so").stdout.strip()
    done = run(
        *(sys.executable, "-m", "pytest", "-qx", "--capture=sys"),
        *("tests/rtos/test_tasks.py", "tests/rtos/test_second_kind.py"),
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

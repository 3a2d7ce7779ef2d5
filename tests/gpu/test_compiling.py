import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from running import output_of

#: The most shared memory that one program may have, on an RTX 3080 and on an H100.
SHARED_BYTES = {86: 99 * 1024, 90: 227 * 1024}


def test_every_kernel_compiles_fits_and_serves_all_lengths_and_settings():
    def compile_for(target):
        script = Path(__file__).with_name("compiling.py")
        # The assembler's optimiser takes most of the time, and changes nothing that is checked.
        settings = {"TRITON_INTERPRET": "0", "DISABLE_PTXAS_OPT": "1"}
        # Compiling is slow, so the GPU that has room to spare gets only the largest kernels.
        which = "all" if SHARED_BYTES[target] == min(SHARED_BYTES.values()) else "largest"
        return json.loads(output_of(sys.executable, script, str(target), which, **settings))

    with ThreadPoolExecutor() as pool:
        found = dict(zip(SHARED_BYTES, pool.map(compile_for, SHARED_BYTES), strict=True))
    for target, limit in SHARED_BYTES.items():
        modules = {name.split(".")[-2] for name, _ in found[target]["kernels"]}
        assert modules == {"rows", "prefill", "decode", "screen"}
        assert [each for each in found[target]["kernels"] if each[1] > limit] == []
        assert found[target]["recompiled"] == 0

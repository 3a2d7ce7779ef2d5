"""Compiles the kernels for a GPU that need not be here: python compiling.py TARGET.

The real launchers are called, so each kernel is specialised just as it would be for a user.
"""

import itertools
import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from qiattn.diagnostics.kernel_checks import EVERY_SETTING, Case
from qiattn.torch.attention.fused import fused
from qiattn.torch.attention.pages import Pages
from qiattn.torch.attention.searching import search_step
from qiattn.torch.kernels import devices, gpu
from qiattn.torch.kernels.heads import Heads

TYPES = torch.float16, torch.bfloat16, torch.float32
compiled = {}


class AbsentGpu:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)


def compile_only(self, *arguments, warmup, run=triton.JITFunction.run, **options):
    kernel = run(self, *arguments, warmup=True, **options)
    assert kernel.asm["cubin"]
    compiled[kernel.hash] = f"{self.fn.__module__}.{kernel.name}", kernel.metadata.shared


def attend(**case):
    case = Case(**case)
    fused(case.call("cpu"), Heads(case.configs))


def search(level=2.0, read_whole=False, **case):
    case, pages = Case(queries=1, **case), Pages()
    call = case.call("cpu")
    pages.append(call.key, call.value)
    flags = torch.zeros(case.batch, case.groups, dtype=torch.bool) if read_whole else None
    search_step(call, pages, Heads(case.configs), level, case.keys, flags)


def softmax(width, dtype=torch.float16, configs=EVERY_SETTING):
    logits, table = torch.zeros(8, 3, width, dtype=dtype), Heads(configs).table(torch.device("cpu"))
    gpu.softmax(logits, table)
    gpu.softmax_backward(logits, table, logits)


triton.runtime.driver.set_active(AbsentGpu())
triton.JITFunction.run = compile_only
devices.kernels_for = lambda tensor: gpu

for queries, dtype in itertools.product((1, 70), TYPES):
    attend(queries=queries, keys=200, dtype=dtype, width=64)
    search(keys=200, dtype=dtype, width=64)
for queries, width in itertools.product((1, 70), (32, 96)):
    attend(queries=queries, keys=200, dtype=torch.float16, width=width)
# The masks add a little shared memory, so each shape of tile is tried with all of them.
for queries, dtype, width in itertools.product((1, 70), TYPES[1:], (64, 128, 256)):
    masks = {"padded": True, "packed": queries > 1, "softcap": 5.0}
    attend(queries=queries, keys=200, dtype=dtype, width=width, **masks)
for dtype, width in itertools.product(TYPES[1:], (96, 256)):
    search(keys=200, dtype=dtype, width=width, padded=True, read_whole=True)
search(keys=200, level=0.0)
search(keys=200, configs=EVERY_SETTING * 4, width=128)
for dtype in TYPES:
    softmax(100, dtype)
kernels = len(compiled)

for queries, keys in ((1, 1), (1, 16), (1, 5000), (2, 2), (16, 64), (333, 4096)):
    attend(queries=queries, keys=keys, batch=3, configs=EVERY_SETTING, groups=8, window=16)
    attend(queries=queries, keys=keys, configs=EVERY_SETTING[:1], causal=False, strided=True)
    search(keys=keys, level=0.5, batch=3, configs=EVERY_SETTING, groups=2)
    softmax(keys, configs=EVERY_SETTING[:1])
print(json.dumps({"kernels": list(compiled.values()), "recompiled": len(compiled) - kernels}))

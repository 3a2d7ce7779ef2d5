"""Compiles the kernels for a GPU that need not be here: python compiling.py TARGET [largest].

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


def largest(dtype):
    """The masks add a little shared memory, so each shape of tile is tried with all of them."""
    for queries, width in itertools.product((1, 70), (128, 256)):
        masks = {"padded": True, "packed": queries > 1, "softcap": 5.0}
        attend(queries=queries, keys=200, dtype=dtype, width=width, **masks)
    search(keys=200, dtype=dtype, width=256, padded=True, read_whole=True)
    softmax(100, dtype)


def lengths_and_settings():
    for queries, keys in ((1, 1), (1, 16), (1, 5000), (2, 2), (16, 64), (333, 4096)):
        attend(queries=queries, keys=keys, batch=3, configs=EVERY_SETTING, groups=8, window=16)
        attend(queries=queries, keys=keys, configs=EVERY_SETTING[:1], causal=False, strided=True)
        search(keys=keys, level=0.5, batch=3, configs=EVERY_SETTING, groups=2)
        softmax(keys, configs=EVERY_SETTING[:1])


largest(torch.bfloat16)
kernels = len(compiled)
if "largest" not in sys.argv:
    largest(torch.float32)
    attend(queries=70, keys=200, dtype=torch.float32, width=64)
    for queries in (1, 70):
        attend(queries=queries, keys=200)
    search(keys=200)
    search(keys=200, level=0.0)
    search(keys=200, configs=EVERY_SETTING * 4, width=96)
    softmax(100)
    kernels = len(compiled)
    lengths_and_settings()
print(json.dumps({"kernels": list(compiled.values()), "recompiled": len(compiled) - kernels}))

"""Compiles the CPU's kernels, keeps them on disk, and runs them on torch's number of threads.

A kernel is a C function of ``(phase, part, parts, job)``. ``job`` is the address of a record of
numbers, most of them the addresses of tensors. One launcher runs every kernel through its address,
so Numba compiles each once, and not again inside a parallel loop.
"""

import ctypes
import hashlib
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.extending import intrinsic

from qiattn import logits, search
from qiattn.progress import notice

#: Sums may be reordered, which lets them be vectorised. NaN and infinity keep their meaning.
OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy"}
_CALLED = OPTIONS | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
INLINED = _CALLED | {"forceinline": True}
#: For the functions that kernels call: the small ones, and those that do a whole step of the work.
inlined, called = numba.njit(**INLINED), numba.njit(**_CALLED)

_SIGNATURE = "void(int64, int64, int64, int64)"
_CALL_FROM_PYTHON = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3, ctypes.c_char_p)
# One of Numba's thread pools aborts the process if two callers use it at once.
_pool = threading.Lock()


class Kernel:
    """A function that is compiled on first use.

    Args:
        job_type: a named tuple of ``int`` and ``float`` fields, which :func:`job_at` reads.
        function: does part ``part`` of ``parts`` of one phase of the job.
    """

    def __init__(self, job_type: Any, function: Callable[[int, int, int, int], None]) -> None:
        self._function = function
        kinds = job_type.__annotations__.values()
        self._pack = struct.Struct("".join("d" if kind is float else "q" for kind in kinds)).pack

    def run(self, job: tuple[Any, ...], parts: int = 1, phases: int = 1) -> None:
        """Run the phases in turn. All parts of a phase finish before the next phase starts."""
        record = self._pack(*job)
        if parts > 1 and _pool.acquire(blocking=False):
            try:
                self._run_on_threads(record, parts, phases)
            finally:
                _pool.release()
        elif parts == phases == 1:
            self._call(0, 0, 1, record)
        else:
            for phase, part in product(range(phases), range(parts)):
                self._call(phase, part, parts, record)

    def _run_on_threads(self, record: bytes, parts: int, phases: int) -> None:
        threads, most = torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS
        # Numba and torch may share OpenMP's threads. If each asked for another number of them,
        # some would be ended and started again at every call.
        before = numba.get_num_threads() if threads < most else None
        try:
            if before:
                numba.set_num_threads(threads)
            _launcher()(self._compiled.address, phases, parts, record)
        finally:
            if before:
                numba.set_num_threads(before)
            if torch.get_num_threads() != threads:  # Numba sets it when its pool starts
                torch.set_num_threads(threads)

    @cached_property
    def _compiled(self) -> Any:
        return _cached(self._function, partial(numba.cfunc, _SIGNATURE, **OPTIONS))

    @cached_property
    def _call(self) -> Any:
        return _callable(self._compiled)


def parts_for(work: int, least_per_thread: int) -> int:
    """How many threads should share this much work. Waking one costs a few microseconds."""
    if work < 2 * least_per_thread:
        return 1
    return int(
        min(work // least_per_thread, torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    )


@inlined
def share(part: int, parts: int, items: int) -> tuple[int, int]:
    """The first item of a part, and the one after its last."""
    return items * part // parts, items * (part + 1) // parts


@intrinsic
def job_at(_context: Any, job_type: Any, address: Any) -> Any:
    """The named tuple that :meth:`Kernel.run` put at this address."""
    kinds = job_type.instance_class.__annotations__.values()
    fields = [numba.float64 if kind is float else numba.int64 for kind in kinds]
    job = numba.types.BaseTuple.from_types(fields, job_type.instance_class)

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.load(
            builder.inttoptr(arguments[1], context.get_value_type(job).as_pointer())
        )

    return job(job_type, address), generate


@intrinsic
def pointer_to(_context: Any, address: Any, kind: Any) -> Any:
    """An address as a pointer to numbers of this numpy type, which can be indexed."""
    pointer = numba.types.CPointer(kind.dtype)

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(numba.int64, kind), generate


@intrinsic
def take_ticket(_context: Any, address: Any) -> Any:
    """The 64-bit count at this address, which goes up by one. No two threads get the same."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        count = builder.inttoptr(arguments[0], ir.IntType(64).as_pointer())
        return builder.atomic_rmw("add", count, ir.IntType(64)(1), "acq_rel")

    return numba.int64(numba.int64), generate


@intrinsic
def _count_at(_context: Any, address: Any) -> Any:
    """A count that :func:`take_ticket` raises. What a thread wrote before it did so is visible."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        count = builder.inttoptr(arguments[0], ir.IntType(64).as_pointer())
        return builder.load_atomic(count, "acquire", 8)

    return numba.int64(numba.int64), generate


@intrinsic
def _zeros_on_stack(_context: Any, _count: Any) -> Any:
    """The address of this many 64-bit zeros, which last until the calling function returns."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        words = builder.alloca(ir.IntType(64), arguments[0])
        cgutils.memset(builder, words, builder.mul(arguments[0], ir.IntType(64)(8)), 0)
        return builder.ptrtoint(words, ir.IntType(64))

    return numba.int64(numba.int64), generate


@intrinsic
def _call_at(_context: Any, _address: Any, _phase: Any, _part: Any, _parts: Any, _job: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        function = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 4)
        builder.call(builder.inttoptr(arguments[0], function.as_pointer()), arguments[1:])

    return numba.void(*[numba.int64] * 5), generate


def _in_parts(kernel: int, phases: int, parts: int, job: int) -> None:
    """Each thread does its own part of a phase, and then any part that no thread has begun.

    So on a busy machine, no phase waits for a thread that the system has not got round to.
    """
    # For each phase, a cache line apart: a claim on each part, and a count of the finished parts.
    start = _zeros_on_stack(8 * phases * (parts + 1))
    for thread in numba.prange(parts):
        for phase in range(phases):
            claims = start + 64 * (parts + 1) * phase
            for turn in range(parts):
                part = (np.int64(thread) + turn) % parts
                if take_ticket(claims + 64 * part) == 0:
                    _call_at(kernel, phase, part, parts, job)
                    take_ticket(claims + 64 * parts)
            # The unfinished parts are all running, so this lasts no longer than one of them.
            while phase < phases - 1 and _count_at(claims + 64 * parts) < parts:
                pass


@cache
def _launcher() -> Any:
    numba.get_num_threads()  # starts Numba's thread pool, which a cached function expects
    compiled = _cached(_in_parts, partial(numba.cfunc, _SIGNATURE, parallel=True))
    return _callable(compiled)


def _callable(compiled: Any) -> Any:
    """It takes the record as bytes, and lets other Python threads run meanwhile."""
    function = _CALL_FROM_PYTHON(compiled.address)
    function.compiled = compiled  # type: ignore[attr-defined]  # keeps the machine code alive
    return function


def _cached(function: Callable[..., Any], compiler: Callable[..., Any]) -> Any:
    """Compile through Numba's cache on disk, if there is anywhere to keep it."""
    # Numba notices changes to the function's own file only. It names the cache's files after the
    # function, so this name brings in all the others.
    function.__qualname__ = f"{function.__name__}_{_sources_digest()}"
    with notice("Preparing a CPU kernel: some seconds, the first time"):
        # A damaged file raises whatever unpickling it raises, and a missing folder RuntimeError.
        with suppress(Exception):
            return compiler(cache=True)(function)
        with suppress(Exception):
            FunctionCache(function).flush()
            return compiler(cache=True)(function)
        return compiler(cache=False)(function)


@cache
def _sources_digest() -> str:
    kernels = Path(__file__).parents[1]
    sources = [*sorted(kernels.rglob("*.py")), Path(logits.__file__), Path(search.__file__)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]

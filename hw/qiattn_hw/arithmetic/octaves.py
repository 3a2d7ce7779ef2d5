"""The engine's logarithm and exponential, and saturation. See :mod:`qiattn.engine.arithmetic`."""

from typing import Any

import numpy as np
from amaranth import C, Cat, Module, Mux, Signal
from amaranth.lib.memory import Memory

from qiattn.engine import formats as f
from qiattn.formats import PSI_FRAC
from qiattn_hw.flow.pipeline import register

LOG_LATENCY, AMPLITUDE_LATENCY = 3, 2


def look_up(m: Module, table: np.ndarray, index: Any) -> Any:
    """An entry of a table that is small enough for LUTs. Past its end it is 0."""
    rom = Memory(shape=int(table.max()).bit_length(), depth=1 << len(index), init=table.tolist())
    m.submodules += rom
    port = rom.read_port(domain="comb")
    m.d.comb += port.addr.eq(index)
    return port.data


def log2(m: Module, value: Any) -> Any:
    """:func:`qiattn.engine.arithmetic.log2`, ``LOG_LATENCY`` cycles later."""
    leading = Signal(range(len(value)), reset_less=True)
    m.d.sync += leading.eq(_leading_one(value))
    padded = register(m, Cat(C(0, f.LOG_INDEX_BITS), value))
    index = register(m, padded.bit_select(leading, f.LOG_INDEX_BITS))
    return register(m, look_up(m, f.LOGS, index) + register(m, leading).shift_left(f.OCTAVE_FRAC))


def amplitude(m: Module, gap: Any, live: Any) -> Any:
    """:func:`qiattn.engine.arithmetic.amplitude`, or 0 unless ``live``, two cycles later."""
    fraction_bits, spare_bits = f.OCTAVE_FRAC + 1, PSI_FRAC - f.ROOT_BITS
    far = fraction_bits + PSI_FRAC.bit_length()
    root = look_up(m, f.ROOTS >> spare_bits, gap[:fraction_bits])
    root = register(m, root, keep_if=live & ~gap[far:].any())
    return register(m, root.shift_left(spare_bits) >> register(m, gap[fraction_bits:far]))


def saturate(value: Any, bits: int) -> Any:
    """:func:`qiattn.engine.arithmetic.saturate`, with no register."""
    top = value[bits - 1 :]
    limit = Cat((~value[-1]).replicate(bits - 1), value[-1])
    return Mux(top.all() | ~top.any(), value[:bits], limit).as_signed()


def _leading_one(value: Any) -> Any:
    """The place of the highest bit that is set, or 0. A tree, as a chain would be too slow."""
    if len(value) == 1:
        return C(0, 0)
    half = 1 << (len(value) - 1).bit_length() - 1
    low, high = _leading_one(value[:half]), value[half:]
    return Cat(Mux(high.any(), _leading_one(high), low) if half > 1 else C(0, 0), high.any())

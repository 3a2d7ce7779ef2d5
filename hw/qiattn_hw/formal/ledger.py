"""Counters that exist only in the proofs."""

from typing import Any

from amaranth import Module, Signal


def balance(m: Module, put: Any, take: Any, *, most: int) -> Any:
    """Earlier cycles with ``put`` less those with ``take``, wide enough to exceed ``most``."""
    level = Signal(range(most + 2))
    m.d.sync += level.eq(level + put - take)
    return level


def fixed_delay(m: Module, put: Any, take: Any, level: Any, cycles: int) -> Any:
    """Whether ``take`` is ``put`` delayed, and ``level`` counts what is between them.

    Induction proves this at once, where a search would list each way to fill the delay line.
    """
    line = Signal(cycles)
    m.d.sync += line.eq(line << 1 | put)
    return (take == line[-1]) & (level == sum(line))

"""Invariants that the blocks state about themselves. Only a formal build contains them."""

from typing import Any

from amaranth import Module
from amaranth.hdl import Assert

#: The ``platform`` of a formal build.
FORMAL = "formal"


def check(m: Module, platform: object, condition: Any, claim: str) -> None:
    """State that ``condition`` holds in every cycle."""
    if platform == FORMAL:
        m.d.comb += Assert(condition, claim, src_loc_at=1)

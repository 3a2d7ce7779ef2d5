"""Invariants that the blocks state about themselves. Only a formal build contains them."""

from typing import Any

from amaranth import Module, Mux, Signal


class Formal:
    """The ``platform`` of a formal build, which collects each check with the module it is in."""

    def __init__(self) -> None:
        self.checks: list[tuple[Module, str, Any]] = []


def check(m: Module, platform: object, condition: Any, claim: str) -> None:
    """State that ``condition`` holds in every cycle."""
    if isinstance(platform, Formal):
        platform.checks.append((m, claim, condition))


def check_read_once(
    m: Module,
    platform: object,
    name: str,
    *,
    depth: int,
    write: Any,
    write_at: Any,
    read: Any,
    read_at: Any,
) -> None:
    """State that each word of a memory is written and read by turns, never in one cycle."""
    if isinstance(platform, Formal):
        written, taken = (
            Mux(enable, 1 << at[: (depth - 1).bit_length()], 0)
            for enable, at in ((write, write_at), (read, read_at))
        )
        # A loss shows a cycle late, by when the proof may assume that its neighbours behaved.
        unread, lost = Signal(depth), Signal()
        m.d.sync += [unread.eq(unread & ~taken | written), lost.eq((written & unread).any())]
        check(m, platform, ~lost, f"the {name} loses no unread word")
        check(m, platform, (taken & unread) == taken, f"the {name} gives no unwritten word")

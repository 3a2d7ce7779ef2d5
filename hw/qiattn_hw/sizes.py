"""The sizes that the gateware is built from. Each block is given those that it needs."""

import attrs

from qiattn.errors import InputError
from qiattn.geometry import ROWS_IN_FLIGHT, SLACK_BEATS, Geometry


def address_bits(name: str, size: int) -> int:
    """The bits that address ``size`` places. Addresses wrap round, so it is a power of two."""
    if type(size) is not int or size < 2 or size.bit_count() != 1:
        raise InputError(f"{name} must be a power of two, and at least 2, not {size!r}")
    return size.bit_length() - 1


@attrs.frozen(kw_only=True)
class Sizes:
    """The sizes of a whole core. :mod:`qiattn.latency` holds only for the defaults.

    Attributes:
        geometry: the lanes and the longest row, which software reads from a register.
        buffer_beats: the depth of each row buffer. It must hold the longest row.
        slack_beats: further beats in the last buffer, or 0 for none.
        rows_in_flight: the most rows that may be in the core at once.
    """

    geometry: Geometry = Geometry()
    buffer_beats: int = attrs.Factory(lambda self: self.geometry.buffer_beats, takes_self=True)
    slack_beats: int = SLACK_BEATS
    rows_in_flight: int = ROWS_IN_FLIGHT

    def __attrs_post_init__(self) -> None:
        address_bits("buffer_beats", self.buffer_beats)
        address_bits("rows_in_flight", self.rows_in_flight)
        if self.slack_beats:
            address_bits("slack_beats", self.slack_beats)
        if self.buffer_beats * self.geometry.lanes < self.geometry.max_row:
            raise InputError(
                f"a buffer of {self.buffer_beats} beats of {self.geometry.lanes} lanes "
                f"cannot hold a row of {self.geometry.max_row}"
            )

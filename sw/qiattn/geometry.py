"""The parameters of one build of the core, and the sizes that follow from them."""

import attrs

from qiattn.errors import InputError

LANE_COUNTS = (1, 2, 4, 8, 16)
LONGEST_ROW = 16_384

#: Rows that may be in the core at once. 32 is the depth of one LUT RAM.
ROWS_IN_FLIGHT = 32
#: The fewest cycles from one row to the next through the dividers.
ROW_INTERVAL = 16
#: Cycles for one step of the recurrence, and so the rows that can share it.
STEP_CYCLES = 8
#: Beats by which the last buffer exceeds the others, to cover the time that the recurrence takes.
SLACK_BEATS = 512
# A shallower buffer would save no block RAM, and would stall short rows.
_MIN_BUFFER_BEATS = 512


@attrs.frozen(kw_only=True)
class Geometry:
    """A build of the core.

    Attributes:
        lanes: logits in one beat of the streams: 1, 2, 4, 8 or 16.
        max_row: the longest row, at most 16,384.
        softmax_only: leave out marking and the steps. A tile that asks for steps is a fault.
    """

    lanes: int = 8
    max_row: int = LONGEST_ROW
    softmax_only: bool = attrs.field(default=False, converter=bool)

    def __attrs_post_init__(self) -> None:
        if type(self.lanes) is not int or self.lanes not in LANE_COUNTS:
            raise InputError(f"lanes must be one of {LANE_COUNTS}, not {self.lanes!r}")
        if type(self.max_row) is not int or not 1 <= self.max_row <= LONGEST_ROW:
            raise InputError(
                f"max_row must be an integer from 1 to {LONGEST_ROW}, not {self.max_row!r}"
            )

    @property
    def buffer_beats(self) -> int:
        """The depth of a row buffer: a power of two that holds the longest row."""
        return max(_MIN_BUFFER_BEATS, 1 << (-(-self.max_row // self.lanes) - 1).bit_length())

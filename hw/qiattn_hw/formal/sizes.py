"""The small build that is proved."""

import sys

from qiattn import geometry

LANES = 2
BUFFER_BEATS = 4
SLACK_BEATS = 2
ROWS_IN_FLIGHT = 2


class SmallGeometry(geometry.Geometry):
    """A geometry without the lower limit on a buffer's depth."""

    @property
    def buffer_beats(self) -> int:
        return BUFFER_BEATS


GEOMETRY = SmallGeometry(lanes=LANES, max_row=LANES * BUFFER_BEATS)


def shrink() -> None:
    """Replace the sizes that no product varies. The gateware reads them as it is imported."""
    if "qiattn_hw.flow.memory" in sys.modules:
        raise RuntimeError("the gateware is already imported at full size: use a new process")
    geometry.ROWS_IN_FLIGHT = ROWS_IN_FLIGHT
    geometry.SLACK_BEATS = SLACK_BEATS

"""The link between a host and the board, as a projection takes it."""

import bisect
import json
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from qiattn.board.design import CLOCK_MHZ
from qiattn.errors import InputError
from qiattn.files import read_text

_MAX_FILE_BYTES = 16 << 20
#: Binary16, there and back.
BYTES_PER_LOGIT = 4


@attrs.frozen(kw_only=True)
class Link:
    """Between the host and the board.

    Attributes:
        mb_s: both directions together, or None for no limit.
        round_trip_s: added to each layer's call.
        is_whole_call: the figures were measured around whole calls, so they include the packing,
            and the core's time when it is idle.
        step_s: measured: all of a call to the engine but the engine's own cycles.
        variation: measured: some tokens' times on the link, each over their mean.
    """

    name: str
    mb_s: float | None
    round_trip_s: float
    is_whole_call: bool = False
    step_s: float | None = None
    variation: tuple[float, ...] = (1.0,)

    @classmethod
    def measured(cls, name: str, timings: list[dict[str, Any]], logits: int) -> "Link":
        """The line through the two timed calls that are either side of this size, or nearest it."""
        paced = [each for each in timings if "paced_s" in each]
        points = sorted(
            (each["rows"] * each["length"], each.get("paced_s") or [each["median_s"]])
            for each in paced or timings
        )
        after = min(max(bisect.bisect(points, (logits,)), 1), len(points) - 1)
        (few, least), (many, most) = points[after - 1], points[after]
        least_s, most_s = float(np.mean(least)), float(np.mean(most))
        if not (logit_s := (most_s - least_s) / (many - few)) > 0:
            raise ValueError("a larger call is no slower than a smaller one")
        nearest = np.array(least if logits - few < many - logits else most)
        return cls(
            name=name,
            mb_s=BYTES_PER_LOGIT / logit_s / 1e6,
            round_trip_s=least_s - few * logit_s,
            is_whole_call=True,
            variation=tuple((nearest / nearest.mean()).tolist()),
        )

    def transfer_s(self, size: Any) -> Any:
        """For so many bytes, without the round trip."""
        return size / (1e6 * (self.mb_s or np.inf))

    def __str__(self) -> str:
        if self.mb_s is None:
            return "none, as the host is on the board"
        basis = "measured" if self.is_whole_call else "estimated"
        call_ms = 1e3 * self.round_trip_s
        return f"{self.name}, {self.mb_s:.3g} MB/s and {call_ms:.2g} ms a call ({basis})"


LINKS = {
    "board": Link(name="board", mb_s=None, round_trip_s=0),
    # A Zynq-7000's processor, and not the cable, sets this rate: so the directions share it.
    "ethernet": Link(name="ethernet", mb_s=62, round_trip_s=300e-6),
}


def load_link(name: str, logits: int) -> Link:
    """A preset, or from a file of ``qiattn doctor --json``, for calls of this size."""
    if name.lower() in LINKS:
        return LINKS[name.lower()]
    if not Path(name).is_file():
        raise InputError(f"the link {name!r} is no file, and not {' or '.join(LINKS)}")
    text = read_text(Path(name), _MAX_FILE_BYTES)
    try:
        report = json.loads(text)
        is_simulated = report["simulated"]
        link = Link.measured(Path(name).name, report["timings"], logits)
        if engine := report.get("engine"):
            rest_s = [t["median_s"] - t["cycles"] / (1e6 * CLOCK_MHZ) for t in engine["timings"]]
            link = attrs.evolve(link, step_s=max(float(np.mean(rest_s)), 0))
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{name} is not a report of qiattn doctor --json: {error!r}") from error
    if is_simulated:
        raise InputError(f"{name} times a simulator, which says nothing of a board")
    return link

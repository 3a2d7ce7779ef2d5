"""What is projected: a model on a host, with a board beside it."""

import math

import attrs

from qiattn.board.design import CLOCK_MHZ
from qiattn.engine import formats
from qiattn.engine.latency import BYTES_PER_CYCLE
from qiattn.engine.layout import Layout
from qiattn.rtos.layout import Policy
from qiattn.rtos.ring import GEOMETRY
from qiattn.testbed.hosts import Host
from qiattn.testbed.links import BYTES_PER_LOGIT, Link
from qiattn.testbed.shapes import Shape
from qiattn.testbed.traffic import EngineStream, Stream

#: What the board's 16-bit DDR sustains: three quarters of its peak.
DDR_MB_S = 1575.0
#: The board's contiguous memory for caches: as its image comes, and with ``cma=288M``.
USUAL_CACHE_BYTES, MOST_CACHE_BYTES = 120 << 20, 280 << 20


@attrs.frozen(kw_only=True)
class Deployment:
    """A model on a host, with a board beside it.

    Attributes:
        context: the prompt's tokens, or the mean of a trace's.
        shared_load: the share of the core that other users' 16K prefills take.
    """

    shape: Shape
    context: int
    host: Host
    link: Link
    ddr_mb_s: float = DDR_MB_S
    shared_load: float = 0.0
    policy: Policy = Policy.PRIORITY

    def clock_mhz(self, way: str) -> float:
        """The rate at which the core or the engine works: the memory's, if that is the lower."""
        per_cycle = BYTES_PER_CYCLE if way == "engine" else BYTES_PER_LOGIT * GEOMETRY.lanes
        return min(CLOCK_MHZ, self.ddr_mb_s / per_cycle)

    def tile(self, way: str, context: int) -> Stream | EngineStream:
        """One sequence's decode step in one layer."""
        shape = self.shape
        if way != "engine":
            return Stream("decode", (context,) * shape.heads, 0)
        group = shape.heads // shape.key_heads
        parts = math.ceil(group / formats.MOST_GROUP)
        sizes = {"heads": shape.key_heads * parts, "group": math.ceil(group / parts)}
        return EngineStream("decode", context, 0, width=self.layout.width, **sizes)

    @property
    def layout(self) -> Layout:
        """Of a head in the engine's cache."""
        return Layout(min(width for width in formats.WIDTHS if width >= self.shape.head_width))

    def cache_bytes(self, tokens: int) -> int:
        """One sequence's, on the board."""
        return self.shape.layers * self.shape.key_heads * self.layout.head_bytes(tokens)

    def why_not(self, way: str, tokens: int, batch: int) -> str | None:
        """What stops a way from serving sequences of this length, if anything does."""
        if way == "search":
            return None if self.host.runs_torch else "it needs torch, which this host lacks"
        if way == "engine":
            if self.shape.head_width > max(formats.WIDTHS):
                return f"its heads are wider than {max(formats.WIDTHS)}"
            if (needed := batch * self.cache_bytes(tokens)) > MOST_CACHE_BYTES:
                return (
                    f"the cache needs {needed / 1e6:,.0f} MB, and the board has at most "
                    f"{MOST_CACHE_BYTES / 1e6:.0f}"
                )
        return None

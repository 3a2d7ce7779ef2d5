"""A flow, as it was any number of cycles ago."""

from typing import Any, NamedTuple

from amaranth import Module

from qiattn_hw.flow.pipeline import delay_flag, register


class Moment(NamedTuple):
    """The two members of a flow."""

    valid: Any
    p: Any


class Timeline:
    """``timeline[k]`` is the flow ``k`` cycles later. Synthesis removes the bits that go unused."""

    def __init__(self, m: Module, source: Any) -> None:
        self._m, self._moments = m, [Moment(source.valid, source.p)]

    def __getitem__(self, cycles: int) -> Moment:
        while len(self._moments) <= cycles:
            valid, payload = self._moments[-1]
            self._moments.append(Moment(delay_flag(self._m, valid), register(self._m, payload)))
        return self._moments[cycles]


def drive(m: Module, sink: Any, source: Any) -> None:
    """Join a flow, or a moment of one, to a flow."""
    m.d.comb += [sink.valid.eq(source.valid), sink.p.eq(source.p)]

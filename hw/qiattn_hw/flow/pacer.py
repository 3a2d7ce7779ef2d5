"""Spacing rows out for a unit that takes several cycles over each."""

from amaranth import Module, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from qiattn_hw.flow.checks import check
from qiattn_hw.flow.pipeline import count, delay_flag
from qiattn_hw.flow.row_tables import RowTables


class Pacer(wiring.Component):
    """Starts the jobs of waiting rows, in order.

    Parameters:
        interval: the fewest cycles from one start to the next; a power of two, at least 2.
        rows_in_flight: the most rows that may be waiting.
        job_bits: each row is ``2 ** job_bits`` jobs.

    Members:
        arrived: another row is waiting.
        start: a job starts. A row table read at ``row`` gives its entry in this cycle.
        row, job: which one is next.
    """

    def __init__(self, *, interval: int, rows_in_flight: int, job_bits: int = 0) -> None:
        self.interval, self.rows_in_flight = interval, rows_in_flight
        super().__init__(
            {
                "arrived": In(1),
                "start": Out(1),
                "row": Out(range(rows_in_flight)),
                "job": Out(job_bits),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        tables = RowTables(m, self.rows_in_flight)
        job_bits = len(self.job)
        started = count(m, self.start, job_bits + tables.index_bits + 1)
        arrived = tables.count(self.arrived)
        waiting = delay_flag(m, arrived != started[job_bits:])
        elapsed = Signal(range(self.interval))
        with m.If(self.start | elapsed.any()):
            m.d.sync += elapsed.eq(elapsed + 1)
        m.d.comb += [
            self.start.eq(waiting & ~elapsed.any()),
            self.job.eq(started),
            self.row.eq(started[job_bits:]),
        ]

        backlog = (arrived - started[job_bits:])[: len(arrived)]
        check(m, platform, backlog.any() | ~self.start, "only a waiting row is started")
        check(m, platform, backlog <= self.rows_in_flight, "the count of waiting rows fits")
        return m

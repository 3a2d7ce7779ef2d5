"""The buffer between two passes."""

from typing import Any

from amaranth import Module, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from qiattn_hw.flow.checks import check_read_once
from qiattn_hw.flow.credits import Credits
from qiattn_hw.flow.memory import ram
from qiattn_hw.flow.pipeline import count, delay, delay_flag, flow, register
from qiattn_hw.flow.row_tables import RowTables
from qiattn_hw.sizes import address_bits

#: Cycles from issuing a read to its beat: the block RAM, and a register to hide its slow output.
READ_LATENCY = 2


class RowBuffer(wiring.Component):
    """Holds each row until its *ticket*, the constants that the next pass needs, has arrived.

    Parameters:
        beat: the layout of a beat, with fields ``lanes`` and ``last``.
        ticket: the layout of a ticket.
        depth: beats held; a power of two, and enough for the longest row.
        rows_in_flight: the most rows held; a power of two.
        slack: further beats held in a second, smaller memory; 0 or a power of two.

    Members:
        claim, room: the credits for ``input``.
        input: the beats.
        tickets: one for each row, after its last beat. With slack it must come more than
            ``READ_LATENCY + 1`` cycles after, so that the beat can reach the main memory.
        may_issue, issue: the credits of whatever follows ``output``.
        output: the beats, ``READ_LATENCY`` cycles after ``issue``.
        ticket: that of a beat's row, in the cycle before the beat is on ``output`` and in that one.
    """

    def __init__(
        self, *, beat: Any, ticket: Any, depth: int, rows_in_flight: int, slack: int = 0
    ) -> None:
        self.depth, self.rows_in_flight, self.slack = depth, rows_in_flight, slack
        self._address_bits = address_bits("depth", depth)
        self._slack_bits = address_bits("slack", slack) if slack else 0
        super().__init__(
            {
                "claim": In(1),
                "room": Out(1),
                "input": In(flow(beat)),
                "tickets": In(flow(ticket)),
                "may_issue": In(1),
                "issue": Out(1),
                "output": Out(flow(beat)),
                "ticket": Out(ticket),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        tables = RowTables(m, self.rows_in_flight)
        m.submodules.credits = credits = Credits(places=self.depth + self.slack)
        m.d.comb += [
            credits.claim.eq(self.claim),
            credits.release.eq(self.issue),
            self.room.eq(credits.available),
        ]

        arrived = count(m, self.input.valid, self._address_bits)
        write, lanes = self.input.valid, self.input.p.lanes
        if self.slack:
            write, lanes = self._slack_queue(m, platform, arrived)
        read_at = count(m, self.issue, self._address_bits)
        write_at = count(m, write, self._address_bits) if self.slack else arrived
        ports = {"depth": self.depth, "write": write, "write_at": write_at, "read_at": read_at}
        stored = ram(m, lanes, style="block", **ports)
        check_read_once(m, platform, "memory", read=self.issue, **ports)

        last = Signal()
        row = tables.count(self.issue & last)
        ends_row = self.input.valid & self.input.p.last
        tickets = tables.count(self.tickets.valid)
        # The tables take a cycle to turn to the next row, which is the gap that rule 2 asks for.
        ready = delay_flag(m, (tickets != row) & ~(self.issue & last))
        # Delaying a row's index costs far less than delaying its ticket.
        late_row = delay(m, row, READ_LATENCY - 1)
        ticket_ports = {"write": self.tickets.valid, "write_at": tickets, "read_at": late_row}
        end_ports = {"write": ends_row, "write_at": tables.count(ends_row), "read_at": row}
        for name, table, read in (
            ("ticket table", ticket_ports, delay_flag(m, self.issue & last, READ_LATENCY - 1)),
            ("table of row ends", end_ports, self.issue & last),
        ):
            check_read_once(m, platform, name, depth=self.rows_in_flight, read=read, **table)
        ticket = tables.store(self.tickets.p, **ticket_ports)
        m.d.comb += [
            last.eq(read_at == tables.store(arrived, **end_ports)),
            self.issue.eq(ready & self.may_issue),
            self.ticket.eq(ticket),
            self.output.valid.eq(delay_flag(m, self.issue, READ_LATENCY)),
            self.output.p.last.eq(delay(m, last, READ_LATENCY)),
            self.output.p.lanes.eq(register(m, stored)),
        ]
        return m

    def _slack_queue(self, m: Module, platform: object, arrived: Any) -> tuple[Any, Any]:
        """A FIFO ahead of the main memory. Side by side, the two would need a wide multiplexer."""
        m.submodules.main_credits = main = Credits(places=self.depth)
        pointer_bits = self._slack_bits + 1
        move = Signal()
        moved = count(m, move, pointer_bits)
        if len(arrived) < pointer_bits:
            arrived = count(m, self.input.valid, pointer_bits)
        m.d.comb += [
            move.eq(main.available & (moved != arrived[:pointer_bits])),
            main.claim.eq(move),
            main.release.eq(self.issue),
        ]
        ports = {"write": self.input.valid, "write_at": arrived, "read_at": moved}
        waiting = ram(m, self.input.p.lanes, depth=self.slack, style="block", **ports)
        check_read_once(m, platform, "slack queue", depth=self.slack, read=move, **ports)
        return delay_flag(m, move, READ_LATENCY), register(m, waiting)

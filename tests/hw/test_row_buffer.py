# amaranth: UnusedElaboratable=no
"""The row buffer alone, between a sender and a receiver that keep the datapath's rules."""

from collections import deque
from typing import NamedTuple

import numpy as np
import pytest

from qiattn.errors import InputError
from qiattn_hw import layouts
from qiattn_hw.flow.row_buffer import READ_LATENCY, RowBuffer

DEPTH, ROWS_IN_FLIGHT = 8, 4
# No slack queue; one smaller than the main memory; and one larger, which needs its own counter.
each_slack = pytest.mark.parametrize("slack", [0, 2, 2 * DEPTH])


class Beat(NamedTuple):
    """Beats and rows are numbered from 0. A beat's number is its data, and a row's its ticket."""

    number: int
    last: bool
    row: int


class Log(NamedTuple):
    """The cycle of each event."""

    claims: list
    tickets: list
    issues: list


def make_buffer(depth=DEPTH, slack=0):
    beat = layouts.beat(12, 1)
    return RowBuffer(beat=beat, ticket=8, depth=depth, rows_in_flight=ROWS_IN_FLIGHT, slack=slack)


@pytest.fixture
def send(rng, run_bench):
    def send(buffer, lengths, *, may_claim, may_ticket, may_issue):
        """Check that rows of these lengths come out whole, in order and with their tickets.

        The last three arguments say, given the cycle, whether that party is willing to act.
        """
        rows = np.repeat(np.arange(len(lengths)), lengths).tolist()
        ends = np.cumsum(lengths) - 1
        beats = [Beat(number, number in ends, row) for number, row in enumerate(rows)]
        log, got = Log([], [], []), []
        ticket_delay = READ_LATENCY + 2 if buffer.slack else 1

        async def bench(ctx):
            unsent, tickets_due, arriving, ticket = deque(beats), deque(), None, None
            for cycle in range(50 * len(beats) + 200):
                # The beat that was claimed in the last cycle arrives, or else noise does.
                beat = arriving or Beat(*rng.integers([1 << 12, 2, 1]).tolist())
                ctx.set(buffer.input.valid, arriving is not None)
                ctx.set(buffer.input.p, {"lanes": [beat.number], "last": beat.last})
                if ends_row := arriving and arriving.last:
                    tickets_due.append(cycle + ticket_delay)

                rows_out = got[-1].row + got[-1].last if got else 0
                has_credit = unsent and unsent[0].row < rows_out + buffer.rows_in_flight
                claims = has_credit and ctx.get(buffer.room) and not ends_row and may_claim(cycle)
                ctx.set(buffer.claim, bool(claims))
                arriving = unsent.popleft() if claims else None
                if claims:
                    log.claims.append(cycle)

                gives_ticket = bool(tickets_due and tickets_due[0] <= cycle and may_ticket(cycle))
                ctx.set(buffer.tickets.valid, gives_ticket)
                ctx.set(buffer.tickets.p, len(log.tickets) if gives_ticket else 255)
                if gives_ticket:
                    tickets_due.popleft()
                    log.tickets.append(cycle)

                ctx.set(buffer.may_issue, allowed := may_issue(cycle))
                if ctx.get(buffer.issue):
                    assert allowed
                    log.issues.append(cycle)
                ticket_before, ticket = ticket, ctx.get(buffer.ticket)
                if ctx.get(buffer.output.valid):
                    assert cycle == log.issues[len(got)] + READ_LATENCY
                    assert ticket == ticket_before
                    output = ctx.get(buffer.output.p)
                    got.append(Beat(output.lanes[0], output.last, ticket))
                if len(got) == len(beats):
                    return
                await ctx.tick()

        run_bench(buffer, bench)
        assert got == beats
        assert all(log.issues[beat.number] > log.tickets[beat.row] for beat in beats)
        assert (np.diff(log.issues)[ends[:-1]] > 1).all(), "a gap must follow each row"
        return log

    return send


def always(cycle):
    return True


@each_slack
@pytest.mark.parametrize("chances", [(1, 1, 1), (0.3, 1, 1), (1, 0.1, 1), (1, 1, 0.2), (0.7,) * 3])
def test_rows_come_out_whole_whoever_stalls(slack, chances, send, rng):
    lengths = [DEPTH] * 3 + [1] * 2 * ROWS_IN_FLIGHT + [*rng.choice([1, 2, DEPTH - 1, DEPTH], 30)]
    claim, ticket, issue = (lambda cycle, p=p: rng.random() < p for p in chances)
    send(make_buffer(slack=slack), lengths, may_claim=claim, may_ticket=ticket, may_issue=issue)


@each_slack
def test_it_takes_exactly_its_size_and_gives_a_row_without_a_gap(slack, send):
    log = send(
        make_buffer(slack=slack),
        [DEPTH] * ROWS_IN_FLIGHT,
        may_claim=always,
        may_ticket=always,
        may_issue=lambda cycle: cycle >= 100,
    )
    assert sum(cycle < 100 for cycle in log.claims) == DEPTH + slack
    assert log.issues[:DEPTH] == [*range(100, 100 + DEPTH)]


@pytest.mark.parametrize("name", ["depth", "slack"])
def test_a_size_that_is_no_power_of_two_is_refused(name):
    with pytest.raises(InputError, match=f"{name} must be a power of two"):
        make_buffer(**{name: 6})

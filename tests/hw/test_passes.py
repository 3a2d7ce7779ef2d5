"""Each of the four passes alone, bit for bit against its part of the fixed-point model."""

import numpy as np
import pytest

from qiattn.fixed import lanes as model
from qiattn.fixed import scalars
from qiattn.formats import FLOOR_FRAC, HALF_NEG_INF, MARK_FRAC, PSI_FRAC
from qiattn.geometry import LANE_COUNTS, LONGEST_ROW
from qiattn_hw.passes.exponential import ExponentialPass
from qiattn_hw.passes.marking import MarkingPass
from qiattn_hw.passes.maximum import MaximumPass
from qiattn_hw.passes.output import OutputPass

# Enough cycles after the last beat for any pass to give all that it has.
DRAIN_CYCLES = 50

pytestmark = pytest.mark.parametrize("lanes", [LANE_COUNTS[0], 4, LANE_COUNTS[-1]])


@pytest.fixture
def rows(lanes, rng):
    """Rows of binary16 patterns, padded to whole beats with masks as the intake pads them."""
    rows = [
        [-np.inf] * (lanes + 1),
        [-65504, 65504],
        [-65504, -65472, -np.inf],
        [-6e-8, 0, 6e-8],
        [0, -31.98, -32, -32.03],  # round the end of the exponential's table
        [0, -1023.5, -1024, -1025],  # round the gap that masks
        [1e-6, -1024],
        *np.eye(lanes) - 3,  # the maximum in each lane
    ]
    for length in [1, max(1, lanes - 1), lanes, lanes + 1, 2 * lanes, 5 * lanes + 3] * 2:
        row = rng.normal(rng.normal(0, 20), rng.choice([0.1, 2, 20]), length)
        rows.append(np.where(rng.random(length) < 0.2, -np.inf, row))
    if lanes == LANE_COUNTS[-1]:
        rows.append(np.zeros(LONGEST_ROW))  # fills every accumulator
    halves = [np.asarray(row, np.float16).view(np.uint16) for row in rows]
    return [np.pad(row, (0, -len(row) % lanes), constant_values=HALF_NEG_INF) for row in halves]


@pytest.fixture
def check(lanes, rng, stream):
    def check(block, *, beats_in, tickets=(), beats_out=(), summary):
        """Send rows through a pass with random gaps, and noise on each port that means nothing.

        Args:
            beats_in, beats_out: for each field of a beat, its port in each lane and its rows.
            tickets: for each field of the ticket, its port and its value for each row.
            summary: the valid flag of what the pass gives once for each row, then its fields
                in the same form as the tickets.
        """
        beat_counts = [len(row) // lanes for row in beats_in[0][1]]
        ends = np.cumsum(beat_counts) - 1
        gaps = rng.choice([0, 1, 5], ends[-1] + 1, p=[0.85, 0.1, 0.05])
        gaps[[0, *ends[:-1] + 1]] += 1  # the cycle after a row's last beat carries none
        times = np.cumsum(gaps + 1) - 1
        valid = np.isin(np.arange(times[-1] + DRAIN_CYCLES), times)
        last = np.isin(times, times[ends])

        def by_lane(fields):
            for ports, rows in fields:
                yield from zip(ports, np.concatenate(rows).reshape(-1, lanes).T, strict=True)

        def amid_noise(port, values, cycles):
            column = rng.integers(0, 1 << len(port), len(valid))
            column[cycles] = values
            return port, column

        inputs = [(block.input.valid, valid), amid_noise(block.input.p.last, last, times)]
        inputs += [amid_noise(port, values, times) for port, values in by_lane(beats_in)]
        for port, values in tickets:
            inputs.append(amid_noise(port, np.repeat(values, beat_counts), [times - 1, times]))

        summary_valid, *summary_fields = summary
        expected = [(summary_valid, *field) for field in summary_fields]
        if beats_out:
            fields = [(block.output.p.last, last), *by_lane(beats_out)]
            expected += [(block.output.valid, *field) for field in fields]
        watched = [port for flag, field, _ in expected for port in (flag, field)]
        seen = stream(block, inputs, watched, 0).reshape(len(expected), 2, -1)
        for (flags, got), (_, port, values) in zip(seen, expected, strict=True):
            np.testing.assert_array_equal(got[flags == 1], values, repr(port))
        if beats_out:
            np.testing.assert_array_equal(np.flatnonzero(seen[-1, 0]), times + block.LATENCY)

    return check


def ports(beats, field):
    return [lane[field] for lane in beats.p.lanes]


def maxima(rows):
    return [row[row.view(np.float16).argmax()] for row in rows]


def amplitudes(rows):
    """Each row's ``u``, and each row's live positions."""
    pairs = [model.exponential(row[None]) for row in rows]
    return [u[0] for u, _ in pairs], [live[0] for _, live in pairs]


def test_maximum(lanes, rows, check):
    block = MaximumPass(lanes=lanes)
    summary = [block.maximum.valid, (block.maximum.p, maxima(rows))]
    check(block, beats_in=[(block.input.p.lanes, rows)], summary=summary)


def test_exponential(lanes, rows, check):
    block = ExponentialPass(lanes=lanes)
    us, lives = amplitudes(rows)
    check(
        block,
        beats_in=[(block.input.p.lanes, rows)],
        tickets=[(block.ticket, maxima(rows))],
        beats_out=[(ports(block.output, "u"), us), (ports(block.output, "live"), lives)],
        summary=[block.energy.valid, (block.energy.p, [u @ u for u in us])],
    )


def test_marking(lanes, rows, check, rng):
    block = MarkingPass(lanes=lanes)
    us, lives = amplitudes(rows)
    scales = scalars.scale(np.array([u @ u for u in us]))
    thresholds, psis, flags, sums, counts = [], [], [], [], []
    for u, live, scale in zip(us, lives, scales, strict=True):
        # Exactly on one of the row's amplitudes, or just above it. No threshold is below 1.
        threshold = model.rescale(rng.choice(u), scale) + rng.integers(2)
        thresholds.append(np.clip(threshold, 1, (1 << MARK_FRAC) - 1))
        psi, marked = model.mark(u, scale, thresholds[-1])
        marked &= live
        psis.append(psi)
        flags.append(marked | ~live)
        sums.append([psi[~marked].sum(), psi[marked].sum()])
        counts.append([np.sum(live & ~marked), np.sum(marked)])
    totals = block.totals
    check(
        block,
        beats_in=[(ports(block.input, "u"), us), (ports(block.input, "live"), lives)],
        tickets=[(block.ticket.scale, scales), (block.ticket.threshold, thresholds)],
        beats_out=[(ports(block.output, "psi"), psis), (ports(block.output, "marked"), flags)],
        summary=[
            totals.valid,
            *zip(totals.p.sums, np.transpose(sums), strict=True),
            *zip(totals.p.counts, np.transpose(counts), strict=True),
        ],
    )


def test_output(lanes, rows, check, rng):
    block = OutputPass(lanes=lanes)
    # Each row has a shift and a floor for its unmarked positions, and for its marked ones.
    smaller = rng.integers(0, 12, (len(rows), 2))
    shifts = rng.integers(-(1 << PSI_FRAC), 1 << PSI_FRAC - 3, (len(rows), 2)) >> smaller
    floors = rng.integers(0, 1 << FLOOR_FRAC - 2, (len(rows), 2)) >> 2 * smaller
    psis, flags, probs = [], [], []
    for u, live, shift, floor in zip(*amplitudes(rows), shifts, floors, strict=True):
        psi, marked = model.mark(u, scalars.scale(u @ u), rng.integers(16, 1 << MARK_FRAC - 1))
        psis.append(psi)
        flags.append(marked | ~live)
        kind = marked.astype(int)
        probs.append(model.to_half(model.probability(psi + shift[kind], floor[kind])) * live)
    pair, end = block.ticket.coefficients, block.ticket.end.as_value()
    ends = rng.integers(0, 1 << len(end), len(rows))
    check(
        block,
        beats_in=[(ports(block.input, "psi"), psis), (ports(block.input, "marked"), flags)],
        tickets=[
            *((pair[kind].shift, shifts[:, kind]) for kind in (0, 1)),
            *((pair[kind].floor, floors[:, kind]) for kind in (0, 1)),
            (end, ends),
        ],
        beats_out=[(block.output.p.lanes, probs)],
        summary=[block.row_end.valid, (block.row_end.p.as_value(), ends)],
    )

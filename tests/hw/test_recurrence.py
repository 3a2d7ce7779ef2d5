"""The recurrence's ring alone, bit for bit against the fixed-point model."""

import numpy as np
import pytest

from qiattn import Config
from qiattn.fixed import scalars
from qiattn.formats import PSI_FRAC, SHARE_FRAC
from qiattn.geometry import LONGEST_ROW, ROWS_IN_FLIGHT, STEP_CYCLES
from qiattn.settings import quantise
from qiattn_hw.scalar.recurrence import Recurrence

# Settings, and how many rows have them. The ring holds STEP_CYCLES rows. A tile of few steps
# follows one of many, which it must not overtake.
TILES = [
    (Config(iterations=127, order="fixed"), 4),
    (Config(iterations=0), STEP_CYCLES + 1),
    (Config(iterations=5, order="fixed"), STEP_CYCLES - 1),
    (Config(iterations=4, order="reversed"), STEP_CYCLES),
    (Config(iterations=1, order="reversed"), STEP_CYCLES + 1),
    (Config(iterations=9, order="optimal"), 2 * STEP_CYCLES),
    (Config(iterations=8, order="guarded", budget=0.05), ROWS_IN_FLIGHT + 1),
    (Config(iterations=8, order="guarded", budget=1.0), 2 * STEP_CYCLES),
]
# A row's length and its marked positions, at their limits. Each tile begins with these.
EDGES = [(1, 1), (LONGEST_ROW, 0), (LONGEST_ROW, 1), (LONGEST_ROW, LONGEST_ROW)]


def totals_of(rng, length, marked):
    """The sums and the counts of a random row whose largest amplitudes are marked."""
    mass = np.sort(np.exp(rng.normal(0, rng.choice([0, 1, 3]), length)))
    psi = (np.sqrt(mass / mass.sum()) * ((1 << PSI_FRAC) - 1)).astype(np.int64)
    rest = length - marked
    return [int(psi[:rest].sum()), int(psi[rest:].sum())], [rest, marked]


def make_rows(rng, rows_in_flight):
    """For each row, what goes into the ring's three inputs, and the gains and steps to expect."""
    inputs, expected = [], []
    for config, row_count in TILES:
        settings = quantise(config)
        others = zip(
            rng.integers(50, 999, 99).tolist(), rng.integers(1, 50, 99).tolist(), strict=True
        )
        for place, shape in enumerate([*EDGES, *others][:row_count]):
            sums, counts = totals_of(rng, *shape)
            row = {"index": len(inputs) % rows_in_flight, "opens_tile": place == 0}
            share = int(scalars.divide(counts[1], sum(counts), SHARE_FRAC))
            inputs.append([settings._asdict() | row, {"sums": sums, "counts": counts}, share])
            gains, steps = scalars.recurrence(np.c_[sums], np.c_[counts], settings)
            expected.append((gains[:, 0].tolist(), steps[0]))
    return inputs, expected


@pytest.mark.parametrize(
    ("rows_in_flight", "gap_chance"), [(2, 0.5), (ROWS_IN_FLIGHT, 0), (ROWS_IN_FLIGHT, 0.9)]
)
def test_rows_leave_in_order_with_the_models_gains(rows_in_flight, gap_chance, rng, run_bench):
    ring = Recurrence(rows_in_flight=rows_in_flight)
    inputs, expected = make_rows(rng, rows_in_flight)
    flows, got = [ring.rows, ring.totals, ring.shares], []

    async def bench(ctx):
        sent, latest = [0] * len(flows), {}
        for _ in range(20_000):
            # A row needs a credit to set out, and comes to the three inputs in turn.
            limits = [min(len(got) + rows_in_flight, len(inputs)), *sent[:-1]]
            for place, (flow, limit) in enumerate(zip(flows, limits, strict=True)):
                valid = sent[place] < limit and rng.random() >= gap_chance
                ctx.set(flow.valid, valid)
                ctx.set(flow.p, inputs[sent[place] if valid else rng.integers(len(inputs))][place])
                sent[place] += valid
            if ctx.get(ring.progress.valid):
                progress = ctx.get(ring.progress.p)
                latest[progress.index] = list(progress.gains), progress.steps
            if ctx.get(ring.done):
                got.append(latest.pop(len(got) % rows_in_flight))
            if len(got) == len(inputs):
                return
            await ctx.tick()

    run_bench(ring, bench)
    assert got == expected

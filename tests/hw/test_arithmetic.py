"""Each arithmetic block against its part of the fixed-point model, in Amaranth's simulator."""

import operator

import numpy as np
import pytest
from amaranth import Module, Signal, signed

from qiattn import formats, tables
from qiattn.fixed import lanes, scalars
from qiattn_hw.arithmetic import multiply
from qiattn_hw.arithmetic.binary16 import FixedToHalf, HalfToFixed, larger
from qiattn_hw.arithmetic.divider import Divider
from qiattn_hw.arithmetic.interpolator import Interpolator
from qiattn_hw.arithmetic.reduce import reduce_rows, tree_latency
from qiattn_hw.scalar.normaliser import Normaliser

EVERY_HALF = np.arange(1 << 16, dtype=np.uint16)
FINITE = EVERY_HALF[np.isfinite(EVERY_HALF.view(np.float16))]


def any_size(rng, bits, count):
    """Unsigned numbers spread evenly over their bit lengths."""
    return rng.integers(0, 1 << bits, count) >> rng.integers(0, bits, count)


def test_every_finite_half_converts(stream):
    block = HalfToFixed()
    outputs = [block.ones_complement, block.negative]
    parts = stream(block, [(block.half, FINITE)], outputs, block.LATENCY)
    np.testing.assert_array_equal(parts.sum(axis=0), lanes.to_fixed(FINITE))


def test_larger_orders_like_floats(rng, stream):
    m, a, b, out = Module(), Signal(16), Signal(16), Signal(16)
    m.d.sync += out.eq(larger(a, b))
    left = rng.choice(FINITE, 3000)
    right = np.where(rng.random(3000) < 0.5, rng.choice([*FINITE[::99], 0xFC00], 3000), left ^ 1)
    (got,) = stream(m, [(a, left), (b, right)], [out], 1)
    got, left, right = (x.astype(np.uint16).view(np.float16) for x in (got, left, right))
    np.testing.assert_array_equal(got, np.maximum(left, right))


def test_probabilities_round_in_every_exponent(rng, stream):
    bits = formats.PROB_FRAC + 1
    edges = [(1 << k) + d for k in range(2, bits) for d in (-2, -1, 0, 1)]
    ties = [((2 * 1500 + 1) << k) + d for k in range(14) for d in (-1, 0)]
    probs = np.concatenate([np.arange(4200), edges, ties, any_size(rng, bits, 4000)])
    live = (rng.random(len(probs)) < 0.95) | (np.arange(len(probs)) < len(probs) - 4000)
    block = FixedToHalf()
    (got,) = stream(block, [(block.prob, probs), (block.live, live)], [block.half], block.LATENCY)
    np.testing.assert_array_equal(got, lanes.to_half(probs * live))
    assert set(got >> 10) == set(range(16))


@pytest.mark.parametrize("table", [tables.EXPONENTIAL, tables.INVERSE_ROOT])
def test_interpolator_in_every_segment(table, rng, stream):
    block = Interpolator(table=table, lanes=3)
    starts = np.arange(len(table.bases)) << table.fraction_bits
    last = (1 << table.fraction_bits) - 1
    arguments = np.stack([starts, starts + last, starts + rng.integers(0, last, len(starts))])
    inputs = list(zip(block.complements, ~arguments % (1 << table.argument_bits), strict=True))
    got = stream(block, inputs, list(block.results), block.LATENCY)
    np.testing.assert_array_equal(got, table(arguments))


@pytest.mark.parametrize(("fraction_bits", "interval", "stages"), [(1, 8, 3), (30, 16, 2)])
def test_divider_at_its_full_rate(fraction_bits, interval, stages, rng, stream):
    block = Divider(
        dividend=signed(38), fraction_bits=fraction_bits, interval=interval, stages=stages
    )
    divisors = np.concatenate([[1, 1, 16384, 16384], 1 + any_size(rng, 14, 200)])
    bound = divisors << stages * interval - 1 - fraction_bits
    dividends = rng.integers(-bound, bound)
    dividends[:4] = [-bound[0], bound[1] - 1, -bound[2], bound[3] - 1]
    valid = np.arange(len(divisors) * interval) % interval == 0
    noise = rng.integers(0, 1 << 14, len(valid))
    inputs = [
        (block.input.valid, valid),
        (block.input.p.dividend, np.where(valid, dividends.repeat(interval), noise)),
        (block.input.p.divisor, np.where(valid, divisors.repeat(interval), noise)),
    ]
    done, got = stream(block, inputs, [block.output.valid, block.output.p], block.latency)
    np.testing.assert_array_equal(done, valid)
    np.testing.assert_array_equal(got[valid], scalars.divide(dividends, divisors, fraction_bits))


def test_square(rng, stream):
    m, value = Module(), Signal(signed(formats.BLEND_BITS))
    out = multiply.square_add(m, value, 7)
    values = any_size(rng, formats.BLEND_BITS - 1, 1000) * rng.choice([-1, 1], 1000)
    (got,) = stream(m, [(value, values)], [out], multiply.SQUARE_LATENCY)
    np.testing.assert_array_equal(got, lanes.square(values) + 7)


def test_a_cascade_multiplies_wide_numbers(rng, stream):
    m, a, b = Module(), Signal(signed(25)), Signal(signed(35))
    low, high = multiply.split(b)
    terms = [multiply.Product(a, low), multiply.Product(a, high, drop=multiply.PORT_BITS)]
    out = multiply.sum_of_products(m, terms, constant=99)
    x, y = rng.integers(-(1 << 24), 1 << 24, 500), rng.integers(-(1 << 34), 1 << 34, 500)
    (got,) = stream(m, [(a, x), (b, y)], [out], multiply.chain_latency(2))
    np.testing.assert_array_equal(got, x * y + 99 >> multiply.PORT_BITS)


def test_reduce_rows_skips_gaps_and_starts_afresh(stream):
    m, valid, last, values = Module(), Signal(), Signal(), [Signal(4) for _ in range(4)]
    done, total = reduce_rows(m, values, operator.add, valid=valid, last=last, width=10)
    inputs = [(valid, [1, 0, 1, 0, 1, 0]), (last, [0, 1, 1, 1, 1, 0])]
    inputs += [(value, [lane, 9, 1, 9, 2, 9]) for lane, value in enumerate(values)]
    flags, totals = stream(m, inputs, [done, total], tree_latency(4) + 1)
    assert totals[flags == 1].tolist() == [10, 8]


def test_scale_over_the_range_of_energies(rng, stream):
    one = formats.U_ONE**2
    edges = [(1 << bit) + d for bit in range(34, 48) for d in (-1, 0)]
    energies = np.concatenate([[one, one << 14], edges, one * 2 ** rng.uniform(0, 14, 500)])
    energies = energies.astype(np.int64)
    block = Normaliser(rows_in_flight=2)
    (got,) = stream(block, [(block.energy.p, energies)], [block.tickets.p.scale], block.LATENCY)
    np.testing.assert_array_equal(got, scalars.scale(energies))

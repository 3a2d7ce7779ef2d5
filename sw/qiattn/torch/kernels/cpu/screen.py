"""The search's first half on the CPU: estimate logits from the codes, and choose what to fetch."""

import math
from typing import Any

import numpy as np

from qiattn.search import LEAST_TOKENS, MOST_DEVIATIONS, PAGE, TRUSTED_DOUBT
from qiattn.torch.kernels.cpu import vectors
from qiattn.torch.kernels.cpu.exponential import amplitude_of
from qiattn.torch.kernels.cpu.launch import called, inlined
from qiattn.torch.kernels.cpu.step import (
    LANES,
    Step,
    first_page,
    floats,
    integers,
    logits_at,
    next_page,
)
from qiattn.torch.kernels.inputs import CODES_IN_WORD

_f32 = np.float32
_DOUBT, _TOP, _SUM = range(3)
# A word's codes are masked where they lie, and their weights make up for their places. The highest
# would set the sign bit, so the upper eight are read two bytes further on.
_HALF_WORD = CODES_IN_WORD // 2
_PLACE_WEIGHTS = np.tile(0.25 ** np.arange(_HALF_WORD, dtype=_f32), 2)


@inlined
def _note(step: Step, row: int, which: int) -> Any:
    return floats(step.page_notes + 4 * (3 * row + which) * step.pages)


@inlined
def _add_codes(codes: int, weights: int, width: int, rows: int, sums: Any) -> Any:
    """Add each token's codes, weighed for each of ``rows`` rows. That is 1 or 3, and a constant."""
    (a, b, c), weight = sums, floats(weights)
    for half in range(width // _HALF_WORD):
        words = vectors.load(codes + 4 * PAGE * (half >> 1) + 2 * (half & 1), PAGE)
        for place in range(_HALF_WORD):
            code, channel = vectors.masked_bits(words, 3 << 2 * place), half * _HALF_WORD + place
            a += code * weight[channel]
            if rows > 1:
                b, c = b + code * weight[width + channel], c + code * weight[2 * width + channel]
    return a, b, c


@called
def estimate(step: Step, head: int, page: int, summary: int, queries: int, weights: int) -> None:
    """A page's estimates and doubts. ``weights`` is scratch for two more rows than a head has."""
    width, first_row, zero = step.width, head * step.members, vectors.zeros(PAGE)
    places = vectors.load(_PLACE_WEIGHTS.ctypes.data, LANES)
    for member in range(step.members):
        base = squares = vectors.zeros(LANES)
        for at in range(0, 4 * width, 4 * LANES):
            query = vectors.load(queries + 4 * member * width + at, LANES)
            cell = query * vectors.load(summary + 4 * width + at, LANES)
            base, squares = base + query * vectors.load(summary + at, LANES), squares + cell * cell
            vectors.store(weights + 4 * member * width + at, cell * places)
        variance = vectors.total(squares) * _f32(1 / 12)
        doubt = min(variance, _f32(MOST_DEVIATIONS) * np.sqrt(variance))
        _note(step, first_row + member, _DOUBT)[page] = doubt
        _note(step, first_row + member, _TOP)[page] = vectors.total(base)
    for member in range(0, step.members, 3):
        codes, own, left = summary + 8 * width, weights + 4 * member * width, step.members - member
        if left == 1:
            sums = _add_codes(codes, own, width, 1, (zero, zero, zero))
        else:
            sums = _add_codes(codes, own, width, 3, (zero, zero, zero))
        for index in range(min(left, 3)):
            row = first_row + member + index
            vectors.store(logits_at(step, row, page), sums[index] + _note(step, row, _TOP)[page])


@called
def weigh_page(step: Step, head: int, page: int, sure: int) -> None:
    """Note a page's share of Z. ``sure`` has a bit for each token whose logit is exact."""
    is_sure = vectors.flags_of(sure, PAGE)
    for row in range(head * step.members, (head + 1) * step.members):
        logits = vectors.load(logits_at(step, row, page), PAGE)
        if sure != integers(step.live)[head * step.pages + page]:
            distrust = max(_note(step, row, _DOUBT)[page] - _f32(TRUSTED_DOUBT), _f32(0))
            logits = vectors.select(is_sure, logits, logits - distrust)
        top = max(vectors.largest(logits), np.finfo(_f32).min)
        u = amplitude_of(logits - top)
        _note(step, row, _TOP)[page], _note(step, row, _SUM)[page] = top, vectors.total(u * u)


@called
def choose(step: Step, head: int, part: int, parts: int, chosen: int) -> None:
    """For this thread's pages, set at ``chosen`` a bit for each further token to fetch."""
    live = integers(step.live + 8 * head * step.pages)
    sure = integers(step.fetched + 8 * head * step.pages)
    tokens = 0
    for page in range(step.pages):
        tokens += vectors.count_bits(live[page])
        integers(chosen)[page] = 0
    least_share = math.log(step.level / max(tokens, LEAST_TOKENS))
    for row in range(head * step.members, (head + 1) * step.members):
        doubts = _note(step, row, _DOUBT)
        tops = _note(step, row, _TOP)
        sums = _note(step, row, _SUM)
        top, z = tops[0], _f32(0)
        for page in range(step.pages):
            top = max(top, tops[page])
        for page in range(step.pages):
            u = amplitude_of(tops[page] - top)
            z += sums[page] * u * u
        # From the maximum, because a huge logit would round the other terms away.
        bound = _f32(math.log(z) + least_share)
        page = first_page(head, part, parts)
        while page < step.pages:
            unsure = live[page] & ~sure[page]
            if unsure:
                gaps = vectors.load(logits_at(step, row, page), PAGE) - top
                # A NaN is not below the bound, so it is fetched and reaches the output.
                integers(chosen)[page] |= unsure & ~vectors.bits_of(gaps < bound - doubts[page])
            page = next_page(page, parts)

"""Attention for one query in each head, split over the keys so that it fills the GPU.

As in Flash-Decoding (Dao et al.), one kernel sums over parts of the keys and a second joins the
parts. A search puts a third before them, which estimates every score from the codes.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from qiattn.search import PAGE
from qiattn.torch.kernels.gpu import step
from qiattn.torch.kernels.gpu.join import SLICE, join_parts
from qiattn.torch.kernels.gpu.launch import launch
from qiattn.torch.kernels.gpu.parts import sum_part
from qiattn.torch.kernels.gpu.screen import estimate_part
from qiattn.torch.kernels.gpu.shared import ALIGNMENT, aligned, padding_arguments, score_arguments
from qiattn.torch.kernels.inputs import Inputs, PagedInputs

# Enough for each processor of a large GPU. A search waits on memory more, so it needs more.
_PROGRAMS, _SEARCH_PROGRAMS, _SCREEN_PROGRAMS = 264, 1024, 4096
_BLOCK_BYTES = 16384
_LEAST = 1
_NOT_STRIDED = None, 0, 0, 0


class _Plan(NamedTuple):
    """How a step is split. ``room`` is for one team's notes, and ``notes`` the size of them all."""

    teams: int
    team_size: int
    parts: int
    part_pages: int
    pages: int
    room: int
    notes: int
    block: int


class _Cache(NamedTuple):
    """Strided or paged. Pages count from token ``origin``, and the padding from ``padded_from``."""

    key: tuple[Tensor | None, int, int, int]
    value: tuple[Tensor | None, int, int, int]
    table: Tensor | None
    groups: int
    origin: int
    first: int
    stop: int
    padded_from: int


def decode(inputs: Inputs, out: Tensor) -> None:
    """Fill ``out``, of ``[batch, heads, 1, value width]``, from keys and values in tensors."""
    _, groups, keys, _ = inputs.value.shape
    stop = max(min(inputs.causal_offset + 1, keys), 0)
    first = min(max(inputs.causal_offset + 1 - inputs.window, 0), stop)
    cache = _Cache(aligned(inputs.key), aligned(inputs.value), None, groups, first, first, stop, 0)
    _attend(inputs, inputs.softcap, cache, out, 0.0, None)


def search(inputs: PagedInputs, out: Tensor, counted: bool) -> Tensor | None:
    """Fill ``out`` from a paged cache. May count the fetched tokens, by part, sequence and head."""
    first, stop = inputs.first, inputs.stop
    span = first - first % PAGE, first, stop, first
    cache = _Cache(_NOT_STRIDED, _NOT_STRIDED, inputs.pages, inputs.groups, *span)
    counts = _attend(inputs, 0.0, cache, out, float(inputs.level), inputs.read_whole)
    return counts if counted else None


@lru_cache(maxsize=256)
def _plan(
    shape: torch.Size, width: int, item_bytes: int, groups: int, pages: int, searches: bool
) -> _Plan:
    batch, heads, _, value_width = shape
    team_size = max(min(_power_of_two(heads // groups), step.LARGEST_TEAM), _LEAST)
    teams = batch * groups * -(-heads // groups // team_size)
    programs = _SEARCH_PROGRAMS if searches else _PROGRAMS
    parts, part_pages = step.split(pages, teams, programs, step.MOST_PARTS.value)
    room = step.room_for_notes(parts, pages, team_size, value_width, searches)
    block = min(_BLOCK_BYTES // (_power_of_two(max(width, value_width)) * item_bytes), 128)
    notes = teams * room * ALIGNMENT.value
    return _Plan(teams, team_size, parts, part_pages, pages, room, notes, block)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _attend(
    inputs: Inputs | PagedInputs,
    softcap: float,
    cache: _Cache,
    out: Tensor,
    level: float,
    read_whole: Tensor | None,
) -> Tensor | None:
    (batch, heads, _, value_width), width = out.shape, inputs.query.shape[3]
    key, value, table, groups, origin, first, stop, padded_from = cache
    pages, searches = max(-((origin - stop) // PAGE), 1), level > 0
    plan = _plan(out.shape, width, out.element_size(), groups, pages, searches)
    notes = out.new_empty(plan.notes, dtype=torch.float32), plan.room, plan.parts, pages
    query, padding = aligned(inputs.query)[:3], padding_arguments(inputs.padding)
    unit, cap_scale = score_arguments(inputs.scale, softcap)
    sizes, counts, screen_parts = (width, value_width, plan.team_size), None, 0
    if table is not None:
        counts = out.new_empty((plan.parts, batch, groups), dtype=torch.int32)
    if searches:
        screen_parts, screen_pages = step.split(
            pages, plan.teams, _SCREEN_PROGRAMS, step.MOST_SCREEN_PARTS.value
        )
        launch(
            estimate_part,
            plan.teams * screen_parts,
            *(*query, *notes, table, None if read_whole is None else read_whole.view(torch.uint8)),
            *(*padding, screen_parts, screen_pages, heads, groups, origin, first, stop, unit),
            *sizes,
            num_warps=1,
            num_stages=1,
        )
    launch(
        sum_part,
        plan.teams * plan.parts,
        *(*query, *notes, *key, *value, table, *padding, counts, screen_parts, plan.part_pages),
        *(heads, groups, origin, first, stop, padded_from, level, unit, cap_scale),
        *(*sizes, plan.block, searches),
        num_stages=3,
    )
    launch(
        join_parts,
        batch * heads * -(-value_width // SLICE.value),
        *(out, *notes, *value, table, inputs.table, inputs.table.shape[0], plan.part_pages),
        *(heads, groups, origin, unit, *sizes, searches),
        num_warps=1,
    )
    return counts

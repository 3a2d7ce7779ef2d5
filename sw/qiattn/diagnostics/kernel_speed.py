"""Times the kernels beside torch's own, on generated heads."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from statistics import median
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as torch_attention

from qiattn.config import Config
from qiattn.search import Search
from qiattn.torch import qi_softmax, scaled_dot_product_attention
from qiattn.torch.attention.call import Call
from qiattn.torch.attention.mask import Mask
from qiattn.torch.attention.pages import Pages
from qiattn.torch.attention.searching import search_step
from qiattn.torch.devices import wait_for
from qiattn.torch.kernels.heads import Heads

CONTEXTS = (1024, 8192, 16_384)
# In a model, other layers push a layer's cache out of the chip's own. So each round goes through
# several sets of inputs, of about this many bytes in all.
_COLD_BYTES, _MOST_SETS = 1 << 28, 32
_ROUNDS = 9

Calls = Sequence[Callable[[], object]]


class HeadShape(NamedTuple):
    """A layer's query heads, its key/value heads, and their width."""

    heads: int
    groups: int
    width: int


class Timing(NamedTuple):
    """One call's seconds beside torch's, and the bytes of keys and values that torch's reads."""

    kernel: str
    context: int
    batch: int
    seconds: float
    torch_seconds: float
    cache_bytes: int = 0
    fetched_share: float | None = None


def generated_heads(
    shape: HeadShape, batch: int, queries: int, keys: int, like: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Normal queries, keys and values. Every other head has a sink, which makes it amplify."""
    query = like.new_empty(batch, shape.heads, queries, shape.width).normal_()
    key, value = like.new_empty(2, batch, shape.groups, keys, shape.width).normal_()
    key[..., 0] = query[..., 0] = 0
    key[:, :, 0, 0] = shape.width**0.5
    seen = torch.arange(keys - queries, keys, device=like.device) + 2.0
    query[:, ::2, :, 0] = seen.log() + 2
    return query, key, value


def time_kernels(shape: HeadShape, context: int, like: Tensor) -> Iterator[Timing]:
    """Each kernel with the default setting, on the device and in the type of ``like``."""
    for batch in (1, 8):
        size = 2 * batch * shape.groups * context * shape.width * like.element_size()
        sets = [generated_heads(shape, batch, 1, context, like) for _ in range(cold_sets(size))]
        pair = (
            [partial(attention, *each, enable_gqa=True) for each in sets]
            for attention in (scaled_dot_product_attention, torch_attention)
        )
        yield Timing("decode", context, batch, *side_by_side(like.device, *pair), size)
        del sets
        yield time_search(shape, context, batch, like)

    inputs = generated_heads(shape, 1, context, context, like)
    pair = (
        [partial(attention, *inputs, is_causal=True, enable_gqa=True)]
        for attention in (scaled_dot_product_attention, torch_attention)
    )
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if like.is_cuda else nullcontext():
        times = side_by_side(like.device, *pair)
    yield Timing("prefill", context, 1, *times)

    query, key, _ = generated_heads(shape._replace(groups=1), 1, 64, context, like)
    logits = query @ key.mT * shape.width**-0.5
    pair = ([partial(each, logits)] for each in (qi_softmax, partial(torch.softmax, dim=-1)))
    yield Timing("softmax", context, 1, *side_by_side(like.device, *pair))


def time_search(shape: HeadShape, context: int, batch: int, like: Tensor) -> Timing:
    """A decode step that searches, on generated heads.

    Their logits have a standard deviation of 2.5, and those that share keys look in nearly the same
    direction. How much is fetched, and so the time, follows from that choice.
    """
    size = 2 * batch * shape.groups * context * shape.width * like.element_size()
    sets = []
    for _ in range(cold_sets(size)):
        own, key, value = generated_heads(shape, batch, 1, context, like)
        shared = torch.randn_like(own[:, : shape.groups])
        query = 2.45 * shared.repeat_interleave(shape.heads // shape.groups, 1) + 0.5 * own
        query[..., 0] = own[..., 0] * 1.3
        sets.append((query, key, value))
    return time_search_on(sets)


def time_search_on(sets: Sequence[tuple[Tensor, Tensor, Tensor]]) -> Timing:
    """The same on these queries, keys and values, with the default setting and level."""
    searches, heads = [], Heads(Config())
    for query, key, value in sets:
        pages = Pages()
        pages.append(key, value)
        call = Call(query, key, value, Mask(), query.shape[3] ** -0.5)
        searches.append(partial(search_step, call, pages, heads, Search().level, pages.length))
    fetched = sum(int(search().counts.sum()) for search in searches) / len(sets)
    exact = [partial(torch_attention, *each, enable_gqa=True) for each in sets]
    times = side_by_side(key.device, searches, exact)
    share = fetched / key.shape[:3].numel()
    return Timing("search", key.shape[2], len(key), *times, 2 * key.nbytes, share)


def cold_sets(bytes_in_one: int) -> int:
    """How many sets of inputs keep each other out of the chip's cache."""
    return min(math.ceil(_COLD_BYTES / bytes_in_one), _MOST_SETS)


def side_by_side(device: torch.device, *rivals: Calls) -> tuple[float, float]:
    """The median seconds of a call, for two rivals that take turns."""
    rounds = [_as_one_call(calls, device) for calls in rivals]
    times: list[list[float]] = [[] for _ in rivals]
    for _ in range(_ROUNDS):
        for run, calls, own in zip(rounds, rivals, times, strict=True):
            own.append(run() / len(calls))
    ours, theirs = map(median, times)
    return ours, theirs


def _as_one_call(calls: Calls, device: torch.device) -> Callable[[], float]:
    """Gives a function that makes the calls and returns their seconds.

    On a GPU they are replayed from a CUDA graph, which leaves Python's time out.
    """

    def on_host() -> float:
        start = perf_counter()
        for call in calls:
            call()
        wait_for(device)
        return perf_counter() - start

    on_host()  # compiles the kernels, and uploads the settings
    if device.type != "cuda":
        return on_host
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()

    def replayed() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # keeps the GPU busy while the timed one is queued
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    return replayed

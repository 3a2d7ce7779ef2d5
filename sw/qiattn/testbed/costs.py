"""What a request takes in each way, on an idle board. Every function is over arrays of requests."""

from typing import Any, NamedTuple

import numpy as np

from qiattn.engine import tiles
from qiattn.engine.layout import BEAT, BLOCK
from qiattn.rtos.ring import DMA_BYTES_PER_CYCLE, GEOMETRY
from qiattn.search import LONGEST_UNSEARCHED, PAGE
from qiattn.testbed.deployment import Deployment
from qiattn.testbed.links import BYTES_PER_LOGIT
from qiattn.testbed.scheduling import alone_s
from qiattn_sim.rtos.timing import usually_fetched

# On a desktop's processor. The first is the least that benchmarks/packing.py accepts, and it
# measures the other two.
PACKING_LOGITS_PER_S = 200e6
PACKING_STEP_S = 0.35e-3
CODING_NUMBERS_PER_S = 75e6
# What screening costs the host's search, as a share of dense attention: docs/search.md's kernel
# at 8K, less the tokens that it fetched.
_SCREENING = 0.15


class Cost(NamedTuple):
    """Seconds in each part, and then some amounts that the break-even figures need."""

    model_s: Any = 0.0
    packing_s: Any = 0.0
    link_s: Any = 0.0
    core_s: Any = 0.0
    link_bytes: Any = 0.0
    offloaded_logits: Any = 0.0

    @property
    def total_s(self) -> Any:
        """Of the four parts."""
        return self.model_s + self.packing_s + self.link_s + self.core_s


class Sizes(NamedTuple):
    """Each request's tokens: those that are cached already, its prompt with those, and its new."""

    cached: np.ndarray
    prompt: np.ndarray
    new: np.ndarray
    batch: int


def request_costs(deployment: Deployment, way: str, sizes: Sizes) -> tuple[Cost, Cost]:
    """Of each request's first token, and of all its later ones together."""
    last = sizes.prompt + sizes.new - 1
    contexts = np.arange(sizes.prompt.min(), last.max() + 1)
    steps = _table(_step(deployment, way, contexts, sizes.batch), len(contexts))
    running, at = steps.cumsum(1), sizes.prompt - contexts[0]
    prefills = _table(_prefill(deployment, way, sizes), len(at))
    first = np.where(sizes.prompt - sizes.cached == 1, steps[:, at], prefills)
    return Cost(*first), Cost(*running[:, last - contexts[0]] - running[:, at])


def _table(cost: Cost, count: int) -> np.ndarray:
    return np.array([np.broadcast_to(part, count) for part in cost], float)


def _step(deployment: Deployment, way: str, contexts: np.ndarray, batch: int) -> Cost:
    """One decode step at each context."""
    host, shape, link = deployment.host, deployment.shape, deployment.link
    weights_s = host.weights_s(shape, batch)
    products_s = batch * host.products_s(shape, contexts, contexts)
    attention_s = products_s + batch * host.softmax_s(shape, contexts)
    if way == "softmax":
        return Cost(weights_s + attention_s)
    if way == "search":
        share = np.minimum(_SCREENING + usually_fetched(contexts) / contexts, 1)
        return Cost(
            weights_s, core_s=attention_s * np.where(contexts > LONGEST_UNSEARCHED, share, 1)
        )

    board_s = batch * shape.layers * alone_s(deployment, way, contexts)
    if way == "qiattn":
        return _through_the_core(deployment, weights_s + products_s, batch * contexts, board_s)
    request, layout = deployment.tile(way, 1).request(), deployment.layout
    # Each 64th step also sends the page that it closes.
    coded = _with_descriptors(layout.page_bytes - layout.keys_at)
    each = request.nbytes + 2 * tiles.reply_words(request) + shape.key_heads * coded / PAGE
    size = batch * shape.layers * each
    packing_s, call_s = batch * shape.layers * PACKING_STEP_S * host.slowness, link.round_trip_s
    if link.step_s is not None:
        packing_s, call_s = 0.0, batch * link.step_s
    return Cost(weights_s, packing_s, shape.layers * call_s + link.transfer_s(size), board_s, size)


def _prefill(deployment: Deployment, way: str, sizes: Sizes) -> Cost:
    """The prompt's tokens that are not cached, all together."""
    host, shape, link, batch = deployment.host, deployment.shape, deployment.link, sizes.batch
    fresh = sizes.prompt - sizes.cached
    seen = batch * fresh * (sizes.cached + sizes.prompt + 1) / 2
    model_s = host.weights_s(shape, batch * fresh) + host.products_s(
        shape, batch * sizes.prompt, seen
    )
    if way == "qiattn":
        per_s = 1e6 * deployment.clock_mhz(way) * GEOMETRY.lanes
        return _through_the_core(
            deployment, model_s, seen, shape.layers * shape.heads * seen / per_s
        )
    model_s += host.softmax_s(shape, seen)
    if way != "engine":
        return Cost(model_s)
    # The host attends, so it reads back what the board holds. Then it uploads the new tokens.
    per_token = batch * shape.layers * shape.key_heads * deployment.layout.page_bytes / PAGE
    size = per_token * (sizes.cached + _with_descriptors(fresh))
    coding_s = batch * shape.cached_numbers(sizes.prompt) / CODING_NUMBERS_PER_S * host.slowness
    link_s = shape.layers * link.round_trip_s + link.transfer_s(size)
    board_s = size / (1e6 * deployment.clock_mhz(way) * DMA_BYTES_PER_CYCLE)
    return Cost(model_s, coding_s, link_s, board_s, size)


def _through_the_core(deployment: Deployment, model_s: Any, seen: Any, core_s: Any) -> Cost:
    shape, link = deployment.shape, deployment.link
    logits = shape.layers * shape.heads * seen
    size = BYTES_PER_LOGIT * logits
    packing_s = logits / PACKING_LOGITS_PER_S * deployment.host.slowness
    link_s = shape.layers * link.round_trip_s + link.transfer_s(size)
    if link.is_whole_call:
        packing_s, link_s = 0.0, np.maximum(link_s - core_s, 0)
    return Cost(model_s, packing_s, link_s, core_s, size, logits)


def _with_descriptors(size: Any) -> Any:
    return size * (1 + BEAT / BLOCK)

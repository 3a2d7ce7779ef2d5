"""Projecting requests under softmax, and under each way of using the search or the board.

The host works on one request at a time, and waits for the board at each layer. A request's layers
take the delays of that many scheduled tiles in a row, so that a busy spell holds them up together.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from qiattn.errors import InputError
from qiattn.rtos.ring import GEOMETRY
from qiattn.testbed.arrivals import Arrivals
from qiattn.testbed.costs import Cost, Sizes, request_costs
from qiattn.testbed.deployment import USUAL_CACHE_BYTES, Deployment
from qiattn.testbed.samples import Sampler, Served
from qiattn.testbed.scheduling import delays_s
from qiattn.testbed.summary import WAYS
from qiattn.testbed.trace import Request
from qiattn.testbed.workloads import Workload

REQUESTS = 10_000
# More tiles than these tell no more, so longer runs draw on the same ones. On a board that nobody
# shares, all are alike.
_MOST_TILES = {"qiattn": 10_000, "engine": 2_000}
_UNSHARED_TILES = 500


@attrs.frozen(kw_only=True)
class Projection:
    """Each request's samples, made as they are asked for, and what belongs to none of them.

    Attributes:
        ways: those of ``WAYS`` that can serve the requests.
        assumed: in words, by topic.
    """

    requests: int
    ways: list[str]
    assumed: dict[str, str]
    samples: Iterator[list[dict[str, Any]]]
    details: dict[str, Any]


def sizes_of(workload: Workload, requests: Sequence[Request], *, is_one_step: bool) -> Sizes:
    """What is cached follows bench's rule. With ``is_one_step``, all but the newest token is."""
    prompt = np.array([each.prompt_tokens or workload.prompt_tokens for each in requests])
    new = np.array([each.new_tokens or workload.new_tokens for each in requests])
    if (longest := int((prompt + new - 1).max())) > GEOMETRY.max_row:
        raise InputError(
            f"the context must be 1 to {GEOMETRY.max_row} tokens, and a request reaches {longest}"
        )
    shared = attrs.evolve(workload, prompt_tokens=int(prompt[0])).shared_tokens
    cached = np.full(len(prompt), shared * (prompt == prompt[0]).all())
    return Sizes(prompt - 1 if is_one_step else cached, prompt, new, workload.batch)


def project(
    deployment: Deployment,
    workload: Workload,
    sizes: Sizes,
    arrivals: Arrivals,
    requests: list[Request] | int,
) -> Projection:
    """Every way that can serve the requests, for the same arrivals. A number of them is drawn."""
    longest = int((sizes.prompt + sizes.new).max())
    refusals = {way: deployment.why_not(way, longest, sizes.batch) for way in WAYS}
    ways = [way for way, why in refusals.items() if not why]
    costs = {way: request_costs(deployment, way, sizes) for way in ("softmax", *ways)}
    whole = {way: Cost(*np.add(*pair)) for way, pair in costs.items()}
    if isinstance(requests, int):
        requests = arrivals.drawn(requests, max(float(each.total_s[0]) for each in whole.values()))
    count, rng = len(requests), np.random.default_rng(arrivals.seed)

    served, details = {}, {}
    for way, (first, _) in costs.items():
        cost = Cost(*(np.resize(part, count) for part in whole[way]))
        new, queue_s, jitter_s = np.resize(sizes.new, count), np.zeros(count), np.zeros(count)
        if way in _MOST_TILES:
            tiles = min(count, _MOST_TILES[way] if deployment.shared_load else _UNSHARED_TILES)
            limit_s = workload.limit_ms / 1e3
            held_s, details[way] = delays_s(deployment, way, tiles, limit_s, arrivals.seed)
            details[way] |= _break_even(deployment, whole["softmax"], whole[way], sizes)
            queue_s = _runs_of(held_s, deployment.shape.layers * new, rng)
            variation = _runs_of(np.array(deployment.link.variation), new, rng) / new
            jitter_s = cost.link_s * (variation - 1)
        first_s = np.resize(first.total_s, count) + (queue_s + jitter_s) / new
        gap_s = (cost.total_s + queue_s + jitter_s - first_s) / np.maximum(new - 1, 1)
        parts = cost.packing_s, cost.link_s + jitter_s, queue_s, cost.core_s
        served[way] = np.stack([first_s, gap_s, *parts], 1)

    def samples(requests: list[Request]) -> Iterator[list[dict[str, Any]]]:
        samplers = {way: Sampler(way) for way in served}
        for number, request in enumerate(requests):
            own, rows = request.sized(workload), []
            for way, sampler in samplers.items():
                first_s, gap_s, *parts_s = served[way][number].tolist()
                service = Served(first_s, [gap_s][: own.new_tokens - 1], *parts_s)
                rows.append(sampler.sample(request.arrival_s, own, service))
            yield rows

    return Projection(
        requests=count,
        ways=ways,
        assumed=_in_words(deployment, sizes, refusals),
        samples=samples(requests),
        details=details.pop("qiattn") | details,
    )


def _runs_of(values: np.ndarray, lengths: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For each length, the sum of so many values in a row, from a random place in their circle."""
    running = np.concatenate([[0], np.tile(values, 2).cumsum()])
    starts = np.resize(rng.permutation(len(values)), len(lengths))
    rounds, rest = np.divmod(lengths, len(values))
    return np.asarray(rounds * values.sum() + running[starts + rest] - running[starts])


def _break_even(deployment: Deployment, plain: Cost, cost: Cost, sizes: Sizes) -> dict[str, Any]:
    plain, cost = (Cost(*np.mean(each, 1).tolist()) for each in (plain, cost))
    megabytes = cost.link_bytes / 1e6
    spare_s = plain.total_s - cost.total_s + deployment.link.transfer_s(cost.link_bytes)
    return {
        "megabytes_per_token": megabytes / float(sizes.batch * sizes.new.mean()),
        # None where the host is done before the board could be, however fast the link.
        "break_even_mb_s": megabytes / spare_s if spare_s > 0 else None,
        "break_even_host_logits_per_s": cost.offloaded_logits / (cost.total_s - cost.model_s)
        or None,
        "link_matches_core_mb_s": megabytes / cost.core_s,
    }


def _in_words(
    deployment: Deployment, sizes: Sizes, refusals: dict[str, str | None]
) -> dict[str, str]:
    def span(counts: np.ndarray) -> str:
        return " to ".join(f"{each:,}" for each in sorted({counts.min(), counts.max()}))

    request = f"a prompt of {span(sizes.prompt)} tokens, and {span(sizes.new)} new"
    if (sizes.prompt - sizes.cached == 1).all() and (sizes.new == 1).all():
        request = f"one decode step, at a context of {span(sizes.prompt)} tokens"
    elif sizes.cached.any():
        request += f". The prompt's first {span(sizes.cached)} are cached already"
    said = {
        "Request": f"A request is {request}. The batch is {sizes.batch}.",
        "Host": f"The host is {deployment.host}.",
        "Link": f"The link is {deployment.link}.",
    }
    if left_out := [f"{WAYS[way]}, because {why}" for way, why in refusals.items() if why]:
        said["Left out"] = f"Left out: {'; '.join(left_out)}."
    longest = int((sizes.prompt + sizes.new).max())
    if not refusals["engine"]:
        size = sizes.batch * deployment.cache_bytes(longest)
        remedy = ", so the board needs cma=288M" if size > USUAL_CACHE_BYTES else ""
        said["Cache"] = f"The engine's cache takes {size / 1e6:,.0f} MB{remedy}."
    return said

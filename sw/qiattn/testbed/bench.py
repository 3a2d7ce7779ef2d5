"""Timing a model under softmax and under QI-Attn, request by request in turn."""

from collections.abc import Iterator
from contextlib import nullcontext
from statistics import median
from time import perf_counter
from typing import Any

import attrs
import torch
from torch import Tensor

from qiattn.backends import Backend
from qiattn.config import Config
from qiattn.errors import InputError
from qiattn.plan import Plan
from qiattn.testbed.arrivals import Arrivals
from qiattn.testbed.random_model import RandomModel
from qiattn.testbed.samples import Sampler, Served
from qiattn.testbed.stopwatch import stopwatch_for
from qiattn.testbed.summary import VARIANTS
from qiattn.testbed.trace import Request
from qiattn.testbed.workloads import Workload
from qiattn.texts import STORY
from qiattn.torch.attention.call import Attended, Call
from qiattn.torch.devices import wait_for
from qiattn.torch.huggingface.language_model import LanguageModel, step
from qiattn.torch.huggingface.layers import QiAttention
from qiattn.torch.huggingface.switch import replaced

REQUESTS, WARM_UP = 100, 3


class Bench:
    """A model, and the QI-Attn to set against its own attention."""

    def __init__(
        self,
        language_model: LanguageModel | RandomModel,
        config: Config | Plan,
        backend: Backend | None = None,
    ) -> None:
        self._attention = QiAttention(language_model.model, config, backend)
        self._loaded, self._backend = language_model, backend
        self._story = torch.tensor(language_model.token_ids(STORY))
        self._stopwatch = stopwatch_for(language_model.model.device)

    def requests(
        self, workload: Workload, arrivals: Arrivals, count: int | None, warm_up: int = WARM_UP
    ) -> list[Request]:
        """Warm both variants up, and lay out the requests."""
        traced = arrivals.requests(count, REQUESTS, 1) if arrivals.trace else []
        sizes = [sized(workload, request) for request in traced] or [workload]
        for each in sizes:
            self._check_fits(each)
        times = []
        for _ in range(max(warm_up, 1)):
            times.append(max(self.serve(variant, sizes[0]).total_s for variant in VARIANTS))
        return traced or arrivals.requests(count, REQUESTS, median(times[len(times) > 1 :]))

    def run(self, workload: Workload, requests: list[Request]) -> Iterator[list[dict[str, Any]]]:
        """Each request's two samples. Both variants get the same prompts and the same arrivals."""
        samplers = {variant: Sampler(variant) for variant in VARIANTS}
        for number, request in enumerate(requests):
            own = sized(workload, request)
            # Each goes first in turn, so that neither always finds the caches warm.
            order = VARIANTS[:: -1 if number % 2 else 1]
            served = {variant: self.serve(variant, own, number) for variant in order}
            yield [samplers[name].sample(request.arrival_s, own, served[name]) for name in VARIANTS]

    def serve(self, variant: str, workload: Workload, number: int = 0) -> Served:
        """Time one request. Its prompt is a stretch of a story, so that attention is realistic."""
        starts = 37 * (number + torch.arange(workload.batch))[:, None]
        prompt = self._story[(starts + torch.arange(workload.prompt_tokens)) % len(self._story)]
        model, backend = self._loaded.model, self._backend
        # A backend keeps its own times.
        attention = self._attention if backend else self._timed_attention
        before = backend and backend.timings()
        with nullcontext() if variant == "softmax" else replaced(model, attention):
            first_s, *between_s = generate(model, prompt, workload.new_tokens)
        if not (backend and before):
            return Served(first_s, between_s, core_s=self._stopwatch.take_seconds())
        after = backend.timings()
        waiting_s = after.waiting_s - before.waiting_s
        # The server's work may overlap this machine's packing: only what was waited for counts.
        core_s = min(after.backend_s - before.backend_s, waiting_s)
        queue_s = min(after.queue_s - before.queue_s, waiting_s - core_s)
        link_s = waiting_s - core_s - queue_s
        packing_s = after.packing_s - before.packing_s
        return Served(first_s, between_s, packing_s, link_s, queue_s, core_s)

    def _timed_attention(self, layer: str, call: Call) -> Attended:
        with self._stopwatch:
            return self._attention(layer, call)

    def _check_fits(self, workload: Workload) -> None:
        tokens = workload.prompt_tokens + workload.new_tokens
        limits = {self._loaded.name: self._loaded.context}
        limits["the backend"] = self._backend.max_row if self._backend else None
        for name, limit in limits.items():
            if limit and tokens > limit:
                raise InputError(f"a request of {tokens} tokens exceeds the {limit} of {name}")


def sized(workload: Workload, request: Request) -> Workload:
    """The workload, with the request's own sizes if it has any."""
    return attrs.evolve(
        workload,
        prompt_tokens=request.prompt_tokens or workload.prompt_tokens,
        new_tokens=request.new_tokens or workload.new_tokens,
    )


@torch.no_grad()
def generate(model: Any, prompt: Tensor, new_tokens: int) -> list[float]:
    """The seconds that each greedy token took. An end-of-text token does not stop it."""
    ids, cache, times = prompt.to(model.device), None, []
    wait_for(ids.device)  # earlier work must not count towards the first token
    for _ in range(new_tokens):
        start = perf_counter()
        logits, cache = step(model, ids, cache)
        ids = logits.argmax(-1)
        wait_for(ids.device)  # as a server must, before it can send the token
        times.append(perf_counter() - start)
    return times

"""Timing a model under softmax and under QI-Attn, request by request in turn."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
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
from qiattn.search import LONGEST_UNSEARCHED, Search
from qiattn.testbed.arrivals import Arrivals
from qiattn.testbed.decoding import WARM_UP_TOKENS, Prefix, greedy
from qiattn.testbed.random_model import RandomModel
from qiattn.testbed.samples import Sampler, Served
from qiattn.testbed.stopwatch import stopwatch_for
from qiattn.testbed.summary import VARIANTS
from qiattn.testbed.trace import Request
from qiattn.testbed.workloads import Workload
from qiattn.texts import STORY
from qiattn.torch.attention.call import Attended, Call
from qiattn.torch.devices import wait_for
from qiattn.torch.huggingface.language_model import LanguageModel
from qiattn.torch.huggingface.layers import QiAttention
from qiattn.torch.huggingface.switch import replaced

REQUESTS, LONG_REQUESTS, WARM_UP = 100, 20, 3
# About 250,000 tokens. Tokenising all of a large text would take gigabytes.
_MOST_CHARACTERS = 1 << 20


class Bench:
    """A model, and the QI-Attn to set against its own attention. Prompts come from ``text``.

    Attributes:
        details: what a reader of the times must know, once :meth:`requests` has laid them out.
    """

    def __init__(
        self,
        language_model: LanguageModel | RandomModel,
        config: Config | Plan,
        backend: Backend | None = None,
        search: Search | None = None,
        text: str = STORY,
    ) -> None:
        self._attention = QiAttention(language_model.model, config, backend, search)
        self._loaded, self._backend, self._search = language_model, backend, search
        self._text = torch.tensor(language_model.token_ids(text[:_MOST_CHARACTERS]))
        self._stopwatch = stopwatch_for(language_model.model.device)
        self._prefixes: dict[str, Prefix] = {}
        self.details: dict[str, Any] = {}

    def requests(
        self, workload: Workload, arrivals: Arrivals, count: int | None, warm_up: int = WARM_UP
    ) -> list[Request]:
        """Prefill what the requests share, warm both variants up, and lay out the requests."""
        trace = arrivals.traced(count)
        traced = trace.requests if trace else []
        sizes = [request.sized(workload) for request in traced] or [workload]
        for each in sizes:
            self._check_fits(each)
        self._prefixes = {}
        self.details = {"prompt_repeated": max(s.prompt_tokens for s in sizes) > len(self._text)}
        if trace:
            self.details["trace"] = trace.details()
        if self._search:
            longest = max(each.prompt_tokens + each.new_tokens - 1 for each in sizes)
            self.details["too_short_to_search"] = longest <= LONGEST_UNSEARCHED
        if sizes[0].shared_tokens and len({each.prompt_tokens for each in sizes}) == 1:
            self._prefill(sizes[0])
        times = []
        for _ in range(max(warm_up, 1)):
            times.append(max(self.serve(variant, sizes[0]).total_s for variant in VARIANTS))
        default = LONG_REQUESTS if self._prefixes else REQUESTS
        return traced or arrivals.drawn(count or default, median(times[len(times) > 1 :]))

    def run(self, workload: Workload, requests: list[Request]) -> Iterator[list[dict[str, Any]]]:
        """Each request's two samples. Both variants get the same prompts and the same arrivals."""
        samplers = {variant: Sampler(variant) for variant in VARIANTS}
        for number, request in enumerate(requests):
            own = request.sized(workload)
            # Each goes first in turn, so that neither always finds the caches warm.
            order = VARIANTS[:: -1 if number % 2 else 1]
            served = {variant: self.serve(variant, own, number) for variant in order}
            yield [samplers[name].sample(request.arrival_s, own, served[name]) for name in VARIANTS]

    def serve(self, variant: str, workload: Workload, number: int = 0) -> Served:
        """Time one request, from the end of the prefill that it shares, if there is one."""
        prompt, cache, backend = self._prompt(workload, number), None, self._backend
        if prefix := self._prefixes.get(variant):
            prompt, cache = prompt[:, prefix.tokens :], prefix.cache()
        before = backend and backend.timings()
        with self._switched_to(variant):
            first_s, *between_s = generate(self._loaded.model, prompt, workload.new_tokens, cache)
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

    def _prefill(self, workload: Workload) -> None:
        """Each variant fills a cache of its own, because the operator changes later keys."""
        shared = self._prompt(workload, 0)[:, : workload.shared_tokens]
        for variant in VARIANTS:
            self.serve(variant, attrs.evolve(workload, prompt_tokens=WARM_UP_TOKENS, new_tokens=1))
            with self._switched_to(variant):
                self._prefixes[variant] = Prefix(self._loaded.model, shared)
            self._stopwatch.take_seconds()  # or else the next request would be charged with them
            self.details[f"{variant}_prefill_s"] = self._prefixes[variant].seconds
        self.details["shared_tokens"] = workload.shared_tokens

    def _prompt(self, workload: Workload, number: int) -> Tensor:
        """A stretch of the text for each sequence, so that attention is realistic."""
        starts = 37 * (number + torch.arange(workload.batch))[:, None]
        return self._text[(starts + torch.arange(workload.prompt_tokens)) % len(self._text)]

    def _switched_to(self, variant: str) -> AbstractContextManager[None]:
        if variant == "softmax":
            return nullcontext()
        # A backend keeps its own times.
        attention = self._attention if self._backend else self._timed_attention
        return replaced(self._loaded.model, attention, paged=self._search is not None)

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


def generate(model: Any, prompt: Tensor, new_tokens: int, cache: Any = None) -> list[float]:
    """The seconds that each greedy token took. An end-of-text token does not stop it."""
    tokens, times = greedy(model, prompt.to(model.device), cache), []
    wait_for(model.device)  # earlier work must not count towards the first token
    for _ in range(new_tokens):
        start = perf_counter()
        next(tokens)
        times.append(perf_counter() - start)
    return times

"""Scoring a model on the haystack task, under softmax and QI-Attn in turn."""

from contextlib import AbstractContextManager, nullcontext
from itertools import islice, takewhile
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch

from qiattn.backends import Backend
from qiattn.search import LONGEST_UNSEARCHED
from qiattn.testbed.decoding import WARM_UP_TOKENS, Prefix, greedy
from qiattn.testbed.intervals import exact_change, exact_rate
from qiattn.testbed.samples import Sampler, Served
from qiattn.testbed.summary import VARIANTS
from qiattn.testbed.sweep.columns import bounded, timing_columns
from qiattn.testbed.sweep.haystack import Task, make_tasks, retrieve
from qiattn.testbed.sweep.study import Point, arrivals_of, config_of, search_of, workload_of
from qiattn.torch.huggingface.language_model import LanguageModel, step
from qiattn.torch.huggingface.switch import enabled


class _Answer(NamedTuple):
    is_right: bool
    served: Served


class _Reader:
    """The model, as one point puts its questions to it."""

    def __init__(self, loaded: LanguageModel, point: Point, backend: Backend | None) -> None:
        self._loaded, self._point, self._backend = loaded, point, backend

    def count(self, text: str) -> int:
        return len(self._loaded.tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    def shown(self, task: Task) -> list[str]:
        return retrieve(task.passages, task.question) if self._point["retrieval"] else task.passages

    def prompt(self, task: Task) -> list[int]:
        return self._loaded.token_ids(task.prompt(self.shown(task)))

    def warm_up(self, task: Task) -> None:
        for variant in VARIANTS:
            with self._switched_to(variant):
                self._continue(self.prompt(task)[-WARM_UP_TOKENS:], 2, None, perf_counter())

    def prefixes(self, tasks: list[Task]) -> dict[str, Prefix]:
        """Each variant's prefill of the haystack, if several questions are about all of it."""
        if len(tasks) == 1 or self._point["retrieval"]:
            return {}
        places = zip(*map(self.prompt, tasks), strict=False)
        shared = [ids[0] for ids in takewhile(lambda ids: len(set(ids)) == 1, places)]
        found = {}
        for variant in VARIANTS:
            with self._switched_to(variant):
                found[variant] = Prefix(self._loaded.model, torch.tensor([shared]))
        return found

    def answer(self, variant: str, task: Task, prefix: Prefix | None) -> _Answer:
        new_tokens = self.count(task.question + task.answer) - self.count(task.question)
        cached, cache = (prefix.tokens, prefix.cache()) if prefix else (0, None)
        with self._switched_to(variant):
            start = perf_counter()
            text, served = self._continue(self.prompt(task)[cached:], new_tokens, cache, start)
        return _Answer(text.strip().startswith(task.answer.strip()), served)

    @torch.no_grad()
    def _continue(
        self, prompt: list[int], new_tokens: int, cache: Any, start: float
    ) -> tuple[str, Served]:
        model, tokens, times = self._loaded.model, [], [start]
        ids = torch.tensor([prompt], device=model.device)
        if self._point["search"]:
            # A prefill is exact, and would give the answer's first token without any search.
            (_, cache), ids = step(model, ids[:, :-1], cache), ids[:, -1:]
        for token in islice(greedy(model, ids, cache), new_tokens):
            times.append(perf_counter())
            tokens.append(int(token))
        first_s, *between_s = np.diff(times).tolist()
        return self._loaded.tokenizer.decode(tokens), Served(first_s, between_s)

    def _switched_to(self, variant: str) -> AbstractContextManager[None]:
        if variant == "softmax":
            return nullcontext()
        config, search = config_of(self._point), search_of(self._point)
        return enabled(self._loaded.model, config, self._backend or "torch", search)


def measure_needle(
    loaded: LanguageModel, point: Point, backend: Backend | None
) -> dict[str, float]:
    """Accuracy and latency over ``requests`` questions. Retrieval's own time is counted."""
    reader, room = _Reader(loaded, point, backend), point["context"] - len(loaded.token_ids(""))
    haystacks = [
        make_tasks(number, point["difficulty"], room, reader.count, point["questions"])
        for number in range(-(-point["requests"] // point["questions"]))
    ]
    reader.warm_up(haystacks[0][0])
    tasks: list[Task] = []
    answers: dict[str, list[_Answer]] = {variant: [] for variant in VARIANTS}
    for haystack in haystacks:
        prefixes = reader.prefixes(haystack)
        for task in haystack[: point["requests"] - len(tasks)]:
            for variant in VARIANTS[:: -1 if len(tasks) % 2 else 1]:
                answers[variant].append(reader.answer(variant, task, prefixes.get(variant)))
            tasks.append(task)
        prefixes.clear()  # so that the next haystack's caches can have their memory

    right = {name: np.array([each.is_right for each in own]) for name, own in answers.items()}
    columns = bounded("accuracy_change", exact_change(right["softmax"], right["qiattn"]))
    for variant in VARIANTS:
        columns |= bounded(f"{variant}_accuracy", exact_rate(right[variant]))
    columns["needle_retrieved"] = float(np.mean([t.needle in reader.shown(t) for t in tasks]))
    if point["search"]:
        shortest = min(len(reader.prompt(task)) for task in tasks)
        columns["too_short_to_search"] = shortest <= LONGEST_UNSEARCHED
    return columns | _timing(point, answers)


def _timing(point: Point, answers: dict[str, list[_Answer]]) -> dict[str, float]:
    pairs = zip(*answers.values(), strict=True)
    slower_s = median(max(each.served.total_s for each in pair) for pair in pairs)
    arrivals = arrivals_of(point).drawn(point["requests"], slower_s)
    requests, workload = [], workload_of(point)
    for variant, own in answers.items():
        sampler = Sampler(variant)
        for arrival, (_, served) in zip(arrivals, own, strict=True):
            sample = sampler.sample(arrival.arrival_s, workload, served)
            requests.append(sample | {"new_tokens": 1 + len(served.between_tokens_s)})
    return timing_columns(requests, point["limit_ms"])

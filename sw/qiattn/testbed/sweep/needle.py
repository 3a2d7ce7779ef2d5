"""Scoring a model on the haystack task, under softmax and QI-Attn in turn."""

from contextlib import nullcontext
from statistics import median
from time import perf_counter

import numpy as np

from qiattn.backends import Backend
from qiattn.testbed.intervals import exact_rate
from qiattn.testbed.samples import Sampler, Served
from qiattn.testbed.summary import VARIANTS
from qiattn.testbed.sweep.columns import bounded, timing_columns
from qiattn.testbed.sweep.haystack import Task, make_task, retrieve
from qiattn.testbed.sweep.study import Point, arrivals_of, config_of, workload_of
from qiattn.torch.huggingface.language_model import LanguageModel
from qiattn.torch.huggingface.switch import enabled


def measure_needle(
    loaded: LanguageModel, point: Point, backend: Backend | None
) -> dict[str, float]:
    """Accuracy and latency over ``requests`` tasks. Retrieval's own time is counted."""

    def count(text: str) -> int:
        return len(loaded.tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    def shown(task: Task) -> list[str]:
        return retrieve(task.passages, task.question) if point["retrieval"] else task.passages

    def answer(variant: str, task: Task) -> tuple[bool, Served]:
        new_tokens = count(task.question + task.answer) - count(task.question)
        switch = enabled(loaded.model, config_of(point), backend or "torch")
        with nullcontext() if variant == "softmax" else switch:
            times = [perf_counter()]
            prompt = task.prompt(shown(task))
            text = loaded.generate(prompt, new_tokens, lambda: times.append(perf_counter())).text
        first_s, *between_s = np.diff(times).tolist()
        return text.strip().startswith(task.answer.strip()), Served(first_s, between_s)

    room = point["context"] - len(loaded.tokenizer("").input_ids)
    tasks = [make_task(n, point["difficulty"], room, count) for n in range(point["requests"])]
    for variant in VARIANTS:
        answer(variant, tasks[0])  # warm-up
    answers = [
        {variant: answer(variant, task) for variant in VARIANTS[:: -1 if number % 2 else 1]}
        for number, task in enumerate(tasks)
    ]
    slower_s = median(max(service.total_s for _, service in each.values()) for each in answers)
    arrivals = arrivals_of(point).requests(len(tasks), len(tasks), slower_s)
    columns = {"needle_retrieved": float(np.mean([task.needle in shown(task) for task in tasks]))}
    requests, workload = [], workload_of(point)
    for variant in VARIANTS:
        sampler = Sampler(variant)
        right, services = zip(*(each[variant] for each in answers), strict=True)
        columns |= bounded(f"{variant}_accuracy", exact_rate(np.array(right)))
        for arrival, service in zip(arrivals, services, strict=True):
            sample = sampler.sample(arrival.arrival_s, workload, service)
            requests.append(sample | {"new_tokens": 1 + len(service.between_tokens_s)})
    return columns | timing_columns(requests, point["limit_ms"])

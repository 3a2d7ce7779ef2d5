"""From how long each request took to serve, to a sample that counts its wait as well."""

from typing import Any, NamedTuple

from qiattn.testbed.arrivals import Queue
from qiattn.testbed.workloads import Workload


class Served(NamedTuple):
    """The seconds that a request took once begun, and the parts that were not the model's."""

    first_token_s: float
    between_tokens_s: list[float]
    packing_s: float = 0.0
    link_s: float = 0.0
    queue_s: float = 0.0
    core_s: float = 0.0

    @property
    def total_s(self) -> float:
        """From the start to the last token."""
        return self.first_token_s + sum(self.between_tokens_s)


class Sampler:
    """Makes one variant's samples, as from a server that takes a request at a time."""

    def __init__(self, variant: str) -> None:
        self._variant, self._queue, self._served = variant, Queue(), 0

    def sample(self, arrival_s: float, workload: Workload, service: Served) -> dict[str, Any]:
        """The next request's row of ``samples.jsonl``. One gap may stand for all, as their mean."""
        total_s = service.total_s
        if len(service.between_tokens_s) == 1:
            total_s += (workload.new_tokens - 2) * service.between_tokens_s[0]
        wait_s = self._queue.wait(arrival_s, total_s)
        self._served += 1
        return {
            "variant": self._variant,
            "request": self._served - 1,
            "arrival_s": arrival_s,
            "prompt_tokens": workload.prompt_tokens,
            "new_tokens": workload.new_tokens,
            "batch": workload.batch,
            "wait_s": wait_s,
            "service_s": total_s,
            "latency_s": workload.latency(wait_s, service.first_token_s, total_s),
            "model_s": total_s - sum(service[2:]),
            **service._asdict(),
            "queue_s": wait_s + service.queue_s,
        }

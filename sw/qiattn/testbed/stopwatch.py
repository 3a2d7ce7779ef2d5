"""Adding up the time of many short stretches of a device's work, without stopping the device."""

from time import perf_counter
from typing import Any

import torch

from qiattn.torch.devices import wait_for


class HostStopwatch:
    """Times each ``with`` block on the CPU, where work is done when its call returns."""

    def __init__(self) -> None:
        self._total_s = self._started_s = 0.0

    def __enter__(self) -> None:
        self._started_s = perf_counter()

    def __exit__(self, *_: object) -> None:
        self._total_s += perf_counter() - self._started_s

    def take_seconds(self) -> float:
        """The total since it was last taken."""
        total_s, self._total_s = self._total_s, 0.0
        return total_s


class GpuStopwatch:
    """Times the GPU work that each ``with`` block queues, by an event before it and one after.

    Waiting for the GPU in each block would stop the host from queueing work ahead of it, and so
    slow down what is being timed.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.current_stream(device)
        # Events are reused, so that making them is paid for in the warm-up.
        self._events: list[Any] = []
        self._recorded = 0

    def __enter__(self) -> None:
        self._record()

    def __exit__(self, *_: object) -> None:
        self._record()

    def take_seconds(self) -> float:
        """The total since it was last taken. This waits for the GPU."""
        wait_for(self._device)
        events, self._recorded = self._events[: self._recorded], 0
        pairs = zip(events[::2], events[1::2], strict=True)
        return float(sum(start.elapsed_time(end) for start, end in pairs)) / 1e3

    def _record(self) -> None:
        if self._recorded == len(self._events):
            self._events.append(torch.cuda.Event(enable_timing=True))
        self._events[self._recorded].record(self._stream)
        self._recorded += 1


def stopwatch_for(device: torch.device) -> HostStopwatch | GpuStopwatch:
    """The kind that suits the device."""
    return GpuStopwatch(device) if device.type == "cuda" else HostStopwatch()

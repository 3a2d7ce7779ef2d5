"""Waiting for a socket, at both ends of the link."""

import os
from time import perf_counter
from typing import Any

import zmq

# Waking an idle core costs more than all the rest of a small tile's round trip.
_AWAKE_S = 300e-6
_give_way = getattr(os, "sched_yield", lambda: None)  # Windows has none


def wait(polled: list[Any], timeout_ms: int) -> list[tuple[Any, int]]:
    """The sockets that are ready, or none after the timeout. Sleeps only after a short while."""
    awake_until = perf_counter() + _AWAKE_S
    while not (ready := zmq.zmq_poll(polled, 0)):
        if perf_counter() > awake_until:
            return zmq.zmq_poll(polled, timeout_ms)
        _give_way()  # ZeroMQ's own thread may need this core
    return ready

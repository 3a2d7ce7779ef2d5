"""The places where points run: processes of our own, or a Dask cluster's workers."""

import multiprocessing
import os
import signal
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from tqdm import tqdm

from qiattn.errors import InputError

_CLUSTER_TIMEOUT_S = 10


class Worker(NamedTuple):
    """Runs one point at a time, on a machine where ``sharing`` workers do so."""

    executor: Executor
    sharing: int
    is_alive: Callable[[], bool]


@contextmanager
def local_workers(count: int) -> Iterator[list[Worker]]:
    """Processes that end with the block, whatever they are doing. They open no port."""
    context, before = multiprocessing.get_context("spawn"), multiprocessing.active_children()
    # A pool each, so that one's death does not take the others' points with it.
    pools = [ProcessPoolExecutor(1, context, _follow_parent) for _ in range(count)]
    try:
        yield [Worker(pool, count, lambda: True) for pool in pools]  # a pool reports its own death
    finally:
        for process in set(multiprocessing.active_children()) - set(before):
            process.kill()
        for pool in pools:
            pool.shutdown(cancel_futures=True)


@contextmanager
def dask_workers(address: str, count: int | None, timed: bool) -> Iterator[list[Worker]]:
    """Up to ``count`` of a cluster's workers. By default all, or one a host for timed points."""
    from distributed import Client
    from distributed.comm.addressing import get_address_host

    client_class: Any = Client
    try:
        client = client_class(address, timeout=_CLUSTER_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach a Dask scheduler at {address}: {error}") from error

    def present() -> list[str]:
        try:
            return sorted(client.nthreads(callback_timeout=_CLUSTER_TIMEOUT_S))
        except (OSError, AttributeError):  # the client drops a scheduler that has gone
            return []

    def is_alive(name: str) -> bool:
        return name in present()

    try:
        with suppress(TimeoutError):
            client.wait_for_workers(1, timeout=_CLUSTER_TIMEOUT_S)
        if not (names := present()):
            raise InputError(f"the Dask cluster at {address} has no workers")
        if timed and not count:
            names = list({get_address_host(name): name for name in names}.values())
        hosts = {name: get_address_host(name) for name in names[:count]}
        sharing = Counter(hosts.values())
        yield [
            Worker(
                client.get_executor(workers=[name], pure=False),
                sharing[host],
                partial(is_alive, name),
            )
            for name, host in hosts.items()
        ]
    finally:
        with suppress(OSError):
            client.close(timeout=_CLUSTER_TIMEOUT_S)


def _follow_parent() -> None:
    """Leave Ctrl-C to the parent, and end with it even if it is killed."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed worker would leak
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()

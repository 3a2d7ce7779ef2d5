"""Taking turns at one backend."""

import threading
from collections import deque


class Turns:
    """A lock that goes to its waiters in the order that they came, which Python's own does not.

    A waiter needs no timeout, because each turn is one call to a backend, which has its own.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: deque[int] = deque()

    def __enter__(self) -> None:
        own = threading.get_ident()
        with self._changed:
            self._waiting.append(own)
            while self._waiting[0] != own:
                self._changed.wait()

    def __exit__(self, *exception: object) -> None:
        with self._changed:
            self._waiting.popleft()
            self._changed.notify_all()

"""The engine behind a server, as its client sees it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from qiattn.backends.engine import Engine, Request
from qiattn.errors import DeviceError, InputError
from qiattn.service import protocol
from qiattn.service.link import Link
from qiattn.service.protocol import Buffer, Kind

#: Sends each body on a link, with at most so many unanswered, and gives the replies.
Pipeline = Callable[[Link, Kind, Iterable[tuple[Buffer, ...]], int], Iterator[memoryview]]


class _Piece(NamedTuple):
    """The server's name for it, which means something only on the link that it came by."""

    link: Link
    name: int


class RemoteEngine(Engine[_Piece]):
    """``ready_link`` gives the client's link, and connects again if that has broken."""

    def __init__(self, ready_link: Callable[[], Link], pipeline: Pipeline) -> None:
        super().__init__()
        self._ready_link, self._pipeline = ready_link, pipeline

    def _obtain(self, sizes: Sequence[int]) -> list[_Piece]:
        link = self._ready_link()
        link.send(Kind.ALLOCATE, protocol.encode_numbers(sizes))
        return [_Piece(link, name) for name in protocol.decode_numbers(link.receive().body)]

    def _release(self, pieces: list[_Piece]) -> None:
        """The server has freed those of a link that broke."""
        for link in {piece.link for piece in pieces}:
            with suppress(DeviceError):
                if link.settle():
                    names = [name for own, name in pieces if own is link]
                    link.send(Kind.FREE, protocol.encode_numbers(names))
                    link.receive()

    def _answer(self, requests: list[tuple[_Piece, np.ndarray]]) -> list[np.ndarray]:
        link, *others = {piece.link for piece, _ in requests}
        if others or not link.settle():
            raise DeviceError(
                "the cache is gone, because the connection that opened it has ended, by a restart "
                "of the server, a timeout, Ctrl-C or a fork: open a new one"
            )
        batches = protocol.batches([Request(piece.name, words) for piece, words in requests])
        # All are sent before any reply is awaited, so that even a large batch is one round trip.
        bodies = self._pipeline(
            link, Kind.ENGINE, map(protocol.encode_tiles, batches), len(batches)
        )
        replies = [words for body in bodies for _, words in protocol.decode_tiles(body)]
        if len(replies) != len(requests):
            raise InputError(f"the server gave {len(replies)} replies to {len(requests)} tiles")
        return replies

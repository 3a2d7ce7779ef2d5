"""The server's record of which client owns which piece of the engine's memory."""

from collections.abc import Sequence

import numpy as np

from qiattn.backends.engine import Engine, Request, no_room
from qiattn.engine import tiles
from qiattn.engine.formats import WIDTHS
from qiattn.engine.layout import BLOCK, Layout
from qiattn.errors import DeviceError, InputError
from qiattn.service import protocol

# The records of smaller pieces could take more memory than the pieces.
_LEAST_BYTES = Layout(min(WIDTHS)).head_bytes(1)
_MOST_BYTES = 16 << 20


class Holdings:
    """A client is known by its connection. Use this only during a turn at the backend."""

    def __init__(self, engine: Engine[object], most_bytes: int) -> None:
        self._engine, self._free_bytes = engine, most_bytes
        self._sizes: dict[object, dict[int, int]] = {}

    def allocate(self, client: object, sizes: Sequence[int]) -> list[int]:
        """The names of new pieces, which are the client's alone."""
        if not all(_LEAST_BYTES <= size <= _MOST_BYTES and size % BLOCK == 0 for size in sizes):
            raise InputError(
                f"a piece must be {_LEAST_BYTES} to {_MOST_BYTES} bytes, in blocks of {BLOCK}"
            )
        if sum(sizes) > self._free_bytes:
            raise no_room(sum(sizes), self._free_bytes, "raise qiattn serve's --cache-memory")
        pieces = self._engine.allocate(sizes)
        self._sizes.setdefault(client, {}).update(zip(pieces, sizes, strict=True))
        self._free_bytes -= sum(sizes)
        return pieces

    def free(self, client: object, pieces: Sequence[int] | None = None) -> None:
        """Give back those of these pieces that are the client's, or else all that it has."""
        owned = self._sizes.get(client, {})
        freed = list(owned.keys() if pieces is None else owned.keys() & pieces)
        self._free_bytes += sum(owned.pop(piece) for piece in freed)
        if not owned:
            self._sizes.pop(client, None)
        self._engine.free(freed)
        self._engine.tidy()

    def answer(self, client: object, requests: Sequence[Request]) -> list[np.ndarray]:
        """The engine's replies. Nothing is done unless they will all fit in one message."""
        owned = self._sizes.get(client, {})
        if not all(piece in owned for piece, _ in requests):
            raise DeviceError("this client has no such cache")
        checked = [
            Request(piece, tiles.placed(words, 0, owned[piece])) for piece, words in requests
        ]
        if len(protocol.batches(checked)) > 1:
            raise InputError(f"the replies would be too large: the limit is {protocol.MAX_BYTES}")
        return self._engine.answer(checked)

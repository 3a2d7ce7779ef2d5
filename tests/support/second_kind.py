"""A kind of tile whose reply may be longer or shorter than its request.

Its body is a list of items of ``taken`` beats each, and each is answered by ``given`` beats that
repeat the item's first word. tests/rtos/second_kind.c is the same kind for the firmware.
"""

import numpy as np

from qiattn import kinds, tile

CODE = 200
LANES = 4
_TAKEN_AT, _GIVEN_AT = 4, 5


class Items(kinds.TileKind):
    def job_for(self, request, geometry, *, tight):
        words = np.frombuffer(request, np.uint16)
        return kinds.Job(words, len(reply_to(words)), len(words))

    def most_cycles(self, request_words, geometry):
        return request_words


def install(monkeypatch):
    monkeypatch.setitem(kinds.KINDS, CODE, Items())


def request(items, taken, given):
    fields = tile.HEADER.encode(magic=tile.MAGIC, version=tile.VERSION, kind=CODE, lanes=LANES)
    header = np.frombuffer(fields.to_bytes(2 * tile.HEADER_WORDS, "little"), np.uint16).copy()
    header[[_TAKEN_AT, _GIVEN_AT]] = taken, given
    return np.append(header, np.arange(1, items + 1, dtype=np.uint16).repeat(taken * LANES))


def reply_to(words):
    taken, given = int(words[_TAKEN_AT]), int(words[_GIVEN_AT])
    return words[tile.HEADER_WORDS :: taken * LANES].repeat(given * LANES)

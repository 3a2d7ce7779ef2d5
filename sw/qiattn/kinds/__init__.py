"""The kinds of tile. Code that moves packets asks here what a request means.

Every kind keeps these rules, and such code assumes nothing else:

1. A request is a 32-byte header, then one or more whole beats.
2. The header's magic, version, kind and lanes lie where :data:`qiattn.tile.HEADER` has them.
3. A reply is one packet of whole beats. Its size follows from the request.
4. The reply's last beat is a status, whose ``fault`` says whether the tile was refused.

To add a kind, subclass :class:`TileKind` and list it in :data:`KINDS`. The firmware's list is in
rtos/tasks/kinds.c.
"""

from qiattn import tile
from qiattn.bitfields import Fields
from qiattn.errors import InputError
from qiattn.geometry import Geometry
from qiattn.kinds.base import Job, TileKind
from qiattn.kinds.rows import Rows

__all__ = ["KINDS", "Job", "TileKind", "job_for"]

#: By the value of the header's ``kind``.
KINDS: dict[int, TileKind] = {tile.KIND_ROWS: Rows()}

_SHARED_FIELDS = Fields({name: tile.HEADER[name] for name in ("magic", "version", "kind", "lanes")})


def job_for(request: memoryview, geometry: Geometry, *, tight: bool = False) -> Job:
    """Check the bytes of a request of any kind, as :meth:`TileKind.job_for` describes."""
    lanes = geometry.lanes
    if len(request) <= 2 * tile.HEADER_WORDS or len(request) % (2 * lanes):
        raise InputError(f"{len(request)} bytes are not a tile of {lanes} lanes")
    header = _SHARED_FIELDS.decode(tile.header_of(request))
    if (header["magic"], header["version"], header["lanes"]) != (tile.MAGIC, tile.VERSION, lanes):
        raise InputError(f"the tile's header is not version {tile.VERSION} for {lanes} lanes")
    if header["kind"] not in KINDS:
        raise InputError(f"the tile's header has an unknown kind, {header['kind']}")
    return KINDS[header["kind"]].job_for(request, geometry, tight=tight)

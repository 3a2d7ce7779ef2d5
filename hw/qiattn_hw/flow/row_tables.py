"""Tables, in LUT RAM, of what is known about each row in flight."""

from typing import Any

from amaranth import Module

from qiattn_hw.flow.memory import ram
from qiattn_hw.flow.pipeline import count
from qiattn_hw.sizes import address_bits


class RowTables:
    """Adds to the module ``m`` tables with an entry for each row, and counts that address them.

    Attributes:
        index_bits: the width of a row's index.
    """

    def __init__(self, m: Module, rows_in_flight: int) -> None:
        self._m = m
        self.index_bits = address_bits("rows_in_flight", rows_in_flight)

    def store(self, value: Any, *, write: Any, read_at: Any, write_at: Any = None) -> Any:
        """Keep each row's ``value``, and give that of row ``read_at`` a cycle later.

        Without ``write_at``, each write is for the next row.
        """
        return ram(
            self._m,
            value,
            depth=1 << self.index_bits,
            style="distributed",
            write=write,
            write_at=self.count(write) if write_at is None else write_at,
            read_at=read_at,
        )

    def recall(self, source: Any, name: str, row: Any) -> Any:
        """The last value of field ``name`` that a flow with an ``index`` field gave for ``row``."""
        return self.store(source.p[name], write=source.valid, write_at=source.p.index, read_at=row)

    def recall_end(self, rows: Any, row: Any, end: Any) -> list[Any]:
        """Assignments to ``end`` of all that the intake knew of how ``row`` ends."""
        fields = {name: end.status[name] for name in ("reverse", "bad_logit", "fault")}
        fields["ends_tile"] = end.ends_tile
        return [field.eq(self.recall(rows, name, row)) for name, field in fields.items()]

    def count(self, event: Any) -> Any:
        """A count of rows: a row index, and one more bit to tell none waiting from all waiting."""
        return count(self._m, event, self.index_bits + 1)

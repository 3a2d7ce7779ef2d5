"""Named bit fields: one description serves the software, the gateware and the manual."""

from typing import Any, NamedTuple


class Field(NamedTuple):
    """``width`` bits, from bit ``offset`` up."""

    offset: int
    width: int
    doc: str


class Fields(dict[str, Field]):
    """The fields of one word, by name."""

    def encode(self, **values: int) -> int:
        """The word with these fields set and the others zero."""
        word = 0
        for name, value in values.items():
            offset, width, _ = self[name]
            if not 0 <= value < 1 << width:
                raise ValueError(f"{name}={value} does not fit in {width} bits")
            word |= int(value) << offset
        return word

    def decode(self, word: Any) -> dict[str, Any]:
        """Every field of an integer, or of each integer in an array."""
        return {name: (word >> f.offset) & ((1 << f.width) - 1) for name, f in self.items()}

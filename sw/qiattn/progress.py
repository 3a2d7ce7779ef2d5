"""Progress bars. They show only on a terminal, and leave nothing behind."""

from collections.abc import Iterable
from typing import Any

LOADING = "Loading PyTorch"


def progress(items: Iterable[Any] | None = None, **options: Any) -> Any:
    """A tqdm bar over ``items``, or one to update."""
    from tqdm import tqdm  # not for `qiattn --help`

    return tqdm(items, leave=False, disable=None, **options)


def notice(text: str) -> Any:
    """Says what the wait is for, during a ``with`` block whose length is unknown."""
    return progress(desc=text, bar_format="{desc}")

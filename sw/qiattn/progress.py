"""Text and progress bars for a terminal. Bars show only on one, and leave nothing behind."""

import re
from collections.abc import Iterable
from typing import Any

import click

LOADING = "Loading PyTorch"
# All but tabs and line feeds, and also the marks that reverse the direction of text.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """With control characters spelt out, so that a name from a file cannot command the terminal."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def say(text: str, *, err: bool = False) -> None:
    """Print a line. Every command prints through this."""
    click.echo(printable(text), err=err)


def progress(items: Iterable[Any] | None = None, **options: Any) -> Any:
    """A tqdm bar over ``items``, or one to update."""
    from tqdm import tqdm  # not for `qiattn --help`

    return tqdm(items, leave=False, disable=options.pop("disable", None), **options)


def notice(text: str) -> Any:
    """Says what the wait is for, during a ``with`` block whose length is unknown."""
    return progress(desc=printable(text), bar_format="{desc}")

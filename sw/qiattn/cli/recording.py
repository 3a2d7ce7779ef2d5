"""What a command that stores a run says when it is cut short."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from qiattn.progress import say

if TYPE_CHECKING:
    from qiattn.runs.store import Run


@contextmanager
def recording(run: "Run") -> Iterator["Run"]:
    """Finishes the run with the block. After an error or Ctrl-C it stays, if it holds anything."""
    try:
        yield run
    except BaseException:
        if not run.discard_if_empty():
            say(f"What finished is in {run.folder}", err=True)
        raise
    run.finish()

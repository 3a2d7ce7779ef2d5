"""The errors that qiattn raises on purpose. The command line prints each as one line."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# The others need transformers, which needs 3.11.
_EXTRAS_FOR_PYTHON_3_10 = {"rtl"}


class QiattnError(Exception):
    """Base of every error below."""


class InputError(QiattnError, ValueError):
    """A setting, an array or a model that cannot be used as given."""


class DeviceError(QiattnError, RuntimeError):
    """A backend that is closed, does not answer, or answers wrongly."""


class MissingToolError(QiattnError, RuntimeError):
    """A program or an optional package that is absent or too old."""


class MissingExtraError(MissingToolError, ModuleNotFoundError):
    """An optional package that is absent. ``extras`` would install all that is needed."""

    extras: frozenset[str]


@contextmanager
def needing(extra: str | None, user: str) -> Iterator[None]:
    """Turn a failed import into an error with the command that installs ``extra``."""
    try:
        yield
    except ModuleNotFoundError as error:
        if extra is None:
            raise
        extras = frozenset({extra, *getattr(error, "extras", ())})
        wanted = f"qiattn[{','.join(sorted(extras))}]"
        # This Python's own pip finds qiattn installed, from wherever, and adds only the extras.
        remedy = f'run {shlex.quote(sys.executable)} -m pip install "{wanted}"'
        if sys.version_info < (3, 14) and extras - _EXTRAS_FOR_PYTHON_3_10:
            remedy = f"install {wanted} under Python 3.14 or later"
        missing = MissingExtraError(f"{user} needs {error.name}: {remedy}")
        missing.name, missing.extras = error.name, extras
        raise missing from error


def first_line(error: BaseException) -> str:
    """The gist of a library's message, which may run on for a page."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def why_unreadable(model: str, error: BaseException) -> str:
    """transformers would fault a missing folder as a bad name on the hub."""
    is_missing = model.startswith(("/", ".")) and not Path(model).exists()
    return "there is no such folder" if is_missing else first_line(error)

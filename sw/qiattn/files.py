"""Reading users' text files, and writing results whole or not at all."""

import io
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from qiattn.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def read_text(path: Path, max_bytes: int) -> str:
    """UTF-8, with or without a byte order mark, and with any line ends."""
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
        if len(content) > max_bytes:
            raise InputError(f"{path} is too large: the limit is {max_bytes >> 20} MiB")
        return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 (byte {error.start}): save it as UTF-8") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


@contextmanager
def reading_text(path: Path) -> Iterator[TextIO]:
    """The same, for a file that may be too large to read whole."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8: save it as UTF-8") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def check_writable(path: Path) -> None:
    """So that a bad place shows before long work, and not after it. Nothing is made."""
    folder = next(filter(os.path.lexists, path.absolute().parents), path)
    if not folder.is_dir():
        raise InputError(f"cannot write {path}: {folder} is not a folder")
    if not os.access(folder, os.X_OK) or not (os.access(folder, os.W_OK) or _is_stream(path)):
        raise InputError(f"cannot write {path}: no permission for {folder}")
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Where to write a file that then replaces ``path`` in one step: Ctrl-C leaves the old one."""
    if _is_stream(path):
        yield path
        return
    path = path.resolve() if path.is_symlink() else path
    check_writable(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        if path.exists():
            draft.touch(0o600)  # the old file may be private
        yield draft
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """As UTF-8, whole or not at all."""
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="replace")


def write_picture(path: Path, figure: "Figure") -> None:
    """Whole or not at all: in the format of its suffix, or else as PNG."""
    suffix = path.suffix.lower().removeprefix(".")
    with replacing(path) as draft:
        known = suffix in figure.canvas.get_supported_filetypes()
        figure.savefig(draft, format=suffix if known else "png", dpi=110)


def _is_stream(path: Path) -> bool:
    """Such as /dev/null or /dev/stdout, which must not be replaced."""
    return path.is_char_device() or path.is_fifo()

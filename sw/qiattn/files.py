"""Reading users' text files, and writing results whole or not at all."""

import io
import os
from pathlib import Path

from qiattn.errors import InputError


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


def check_writable(path: Path) -> None:
    """Make the file's folder, so that a bad place shows before long work and not after it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {path.parent}: {error.strerror}") from error
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}")


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace the file in one step, so that Ctrl-C leaves the old one or the new."""
    check_writable(path)
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)

"""The key that a server and its clients share: 32 random bytes."""

import os
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

from qiattn.errors import InputError
from qiattn.files import check_writable

_FORMAT = "qiattn-key-1"
_CONTENT = re.compile(rf"\s*{_FORMAT}\s+([0-9a-f]{{64}})\s*", re.IGNORECASE)
_MAX_FILE_CHARACTERS = 4096


class Key(NamedTuple):
    """Its bytes."""

    secret: bytes

    def __repr__(self) -> str:
        return "Key(...)"  # tracebacks get pasted into reports


def is_named() -> bool:
    """Whether the environment names a key, which a server then requires on loopback too."""
    return bool(os.environ.get("QIATTN_KEY_FILE"))


def default_path() -> Path:
    """Where the key is unless another file is named."""
    return Path(os.environ.get("QIATTN_KEY_FILE") or Path.home() / ".config/qiattn/key")


def create(path: Path) -> None:
    """Write a new key that only its owner can read. An existing one is never replaced."""
    check_writable(path)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        draft.write(f"{_FORMAT} {os.urandom(32).hex()}\n")
        draft.flush()
        os.fsync(draft.fileno())  # boards are switched off at the wall
        try:
            os.link(draft.name, path)
        except FileExistsError:
            raise InputError(f"{path} exists: delete it first to replace the key") from None


def load(path: Path) -> Key:
    """Read a key, refusing a file that other users could have read or changed."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            mode = os.fstat(file.fileno()).st_mode
            content = _CONTENT.fullmatch(file.read(_MAX_FILE_CHARACTERS))
    except OSError as error:
        raise InputError(f"cannot read the key {path}: {error.strerror}") from error
    if not content:
        raise InputError(f"{path} is not a key made by qiattn keygen ({_FORMAT})")
    if os.name == "posix" and mode & 0o077:
        raise InputError(f"other users have access to the key: run chmod 600 {path}")
    return Key(bytes.fromhex(content[1]))

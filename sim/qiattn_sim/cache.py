"""Keeps the results of slow builds, for as long as they are whole and their sources unchanged.

A build reports the files that it read. Their digests, and the digest of what it made, are kept in
a record beside the result, and are checked each time that the result is asked for.
"""

import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import platformdirs
from filelock import FileLock, Timeout

from qiattn.errors import QiattnError
from qiattn.files import replacing, write_text

BUILD_TIMEOUT_S = 900


class Built(NamedTuple):
    """The file that a build made, and the files that it read."""

    product: Path
    sources: Sequence[Path] = ()


def cache_folder() -> Path:
    """Where the results are kept: ``QIATTN_CACHE``, or the user's cache folder."""
    return Path(os.environ.get("QIATTN_CACHE") or platformdirs.user_cache_dir("qiattn")).absolute()


def cached(name: str, recipe: object, build: Callable[[Path], Built]) -> Path:
    """The result of a build, which is run now if the result is missing, damaged or out of date.

    Args:
        name: such as ``core.so``. The result's name also has the digest of its content.
        recipe: all that decides the result, apart from the sources that the build reports.
            Recipes are compared by their ``repr``.
        build: makes the file, in the scratch folder that it is given.
    """
    plain_path = cache_folder() / name
    record = _tagged(plain_path, _digest(repr(recipe).encode())).with_suffix(".json")
    if result := _look_up(record, plain_path):
        return result
    try:
        record.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(record.with_suffix(".lock"), timeout=BUILD_TIMEOUT_S):
            # Another process may have built it while this one waited for the lock.
            return _look_up(record, plain_path) or _build(record, plain_path, build)
    except Timeout as error:
        raise QiattnError(f"another process has been compiling {name} for too long") from error
    except OSError as error:
        raise QiattnError(f"cannot compile {name}: {error}. Set QIATTN_CACHE") from error


def file_digest(path: Path) -> str:
    """A short digest of a file's content."""
    return _digest(path.read_bytes())


def _look_up(record: Path, plain_path: Path) -> Path | None:
    try:
        recorded = json.loads(record.read_bytes())
        result = _tagged(plain_path, recorded["product"])
        digests = {result: recorded["product"], **recorded["sources"]}
        is_current = all(file_digest(Path(path)) == digest for path, digest in digests.items())
    except (OSError, ValueError, KeyError, TypeError):  # a file is gone, or the record is damaged
        return None
    return result if is_current else None


def _build(record: Path, plain_path: Path, build: Callable[[Path], Built]) -> Path:
    began = time.time()
    # Make cannot work in a folder whose name has a space, as a home folder's may.
    with tempfile.TemporaryDirectory() as folder:
        product, sources = build(Path(folder))
        product_digest = file_digest(product)
        result = _tagged(plain_path, product_digest)
        with replacing(result) as draft:
            shutil.copyfile(product, draft)
    sources = [path for path in sources if not path.is_relative_to(folder)]
    digests = {str(path): file_digest(path) for path in sources}
    # A source that was saved during the build may differ from what the build read.
    if not any(began < path.stat().st_mtime <= time.time() for path in sources):
        write_text(record, json.dumps({"product": product_digest, "sources": digests}))
    return result


def _tagged(path: Path, digest: str) -> Path:
    return path.with_stem(f"{path.stem}-{digest}")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]

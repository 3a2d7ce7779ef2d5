"""Jets from files, a few at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
from numpy.lib.format import open_memmap
from numpy.lib.npyio import NpzFile

from qiattn.errors import InputError
from qiattn.qvit.model import FEATURES, IMAGE_SHAPE

_CHUNK = 32
_IMAGE_COLUMNS = ("X_jets", "X")
#: The side of a pixel, in rapidity and in azimuth: one crystal of the CMS barrel.
PIXEL = 0.0174
_ELECTRON, _MUON, _PHOTON = 11, 13, 22
_NEUTRAL = (_PHOTON, 111, 130, 310, 2112, 3122, 3212, 3322)
_INVISIBLE = (0, 12, 14, 16)


class Chunk(NamedTuple):
    """Images with channels first, each jet's pT and mass, and its label."""

    images: np.ndarray
    features: np.ndarray
    labels: np.ndarray


def read_jets(path: Path, labels: Path | None = None) -> Iterator[Chunk]:
    """CMS images in HDF5 or Parquet, or constituents in .npy (with ``labels``) or .npz."""
    readers = {".h5": _hdf5, ".hdf5": _hdf5, ".parquet": _parquet, ".npz": _npz}
    suffix = path.suffix.lower()
    if suffix not in {*readers, ".npy"}:
        raise InputError(f"{path} is none of {', '.join(readers)} and .npy")
    if (suffix == ".npy") != (labels is not None):
        raise InputError(f"{path}: a .npy of constituents needs --labels, and no other file does")
    try:
        if labels:
            yield from _constituents(*(open_memmap(each, "r") for each in (path, labels)))
        else:
            yield from readers[suffix](path)
    except (BadZipFile, OSError, EOFError, ValueError, TypeError) as error:
        raise InputError(f"{path}: {error}") from error


def from_constituents(particles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Images and features from ``[jets, particles, (pT, rapidity, azimuth, PDG id)]``.

    Padding has no pT. Particles count as massless, and outside the image only in the features.
    Without the ids, an image has one channel, for all particles.
    """
    if not np.isfinite(particles).all() or (particles[..., 0] < 0).any():
        raise InputError("a constituent has a NaN, an infinity or a negative pT")
    pt, rapidity, azimuth, *ids = np.moveaxis(particles.astype(np.float64), -1, 0)
    px, py, pz, energy = (
        (pt * each).sum(1)
        for each in (np.cos(azimuth), np.sin(azimuth), np.sinh(rapidity), np.cosh(rapidity))
    )
    jet_pt = np.hypot(px, py)
    mass = np.sqrt(np.maximum(energy**2 - pz**2 - jet_pt**2, 0))

    centre = (pt * rapidity).sum(1) / np.maximum(pt.sum(1), 1e-300)
    turned = (azimuth - np.arctan2(py, px)[:, None] + np.pi) % (2 * np.pi) - np.pi
    side = IMAGE_SHAPE[1]
    row, column = (
        np.floor(each / PIXEL + side / 2) for each in (rapidity - centre[:, None], turned)
    )
    seen = (np.minimum(row, column) >= 0) & (np.maximum(row, column) < side)
    channels = _detected(np.abs(ids[0])) if ids else [seen]
    images = np.zeros((len(pt), len(channels), side, side), np.float32)
    for channel, hits in enumerate(channels):
        at = np.nonzero(hits & seen)
        np.add.at(images[:, channel], (at[0], row[at].astype(int), column[at].astype(int)), pt[at])
    return images, np.stack([jet_pt, mass], 1)


def _detected(kind: np.ndarray) -> list[np.ndarray]:
    """Which particles the tracker sees, and the two calorimeters."""
    showers, visible = np.isin(kind, (_ELECTRON, _PHOTON, 111)), ~np.isin(kind, _INVISIBLE)
    return [visible & ~np.isin(kind, _NEUTRAL), showers, visible & ~showers & (kind != _MUON)]


def _constituents(particles: np.ndarray, labels: np.ndarray) -> Iterator[Chunk]:
    if particles.ndim != 3 or particles.shape[2] not in (3, 4):
        raise InputError(
            f"constituents must be [jets, particles, 3 or 4], not {list(particles.shape)}"
        )
    _check_lengths(particles, labels=labels)
    for part in _parts(len(particles)):
        yield Chunk(*from_constituents(particles[part]), labels[part].reshape(-1))


def _npz(path: Path) -> Iterator[Chunk]:
    with path.open("rb") as archive, NpzFile(archive) as file:
        particles, labels = (file[_column(file, name)] for name in (["X"], ["y"]))
    return _constituents(particles, labels)


def _hdf5(path: Path) -> Iterator[Chunk]:
    import h5py

    with h5py.File(path) as file:
        names = _cms_columns(file)
        images, *others = (file[name] for name in names)
        _check_lengths(images, **dict(zip(names[1:], others, strict=True)))
        for part in _parts(len(images)):
            yield _cms_chunk(images[part], *(each[part] for each in others))


def _parquet(path: Path) -> Iterator[Chunk]:
    from pyarrow import parquet

    with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        names = _cms_columns(file.schema_arrow.names)
        for batch in file.iter_batches(_CHUNK, columns=names, use_threads=False):
            yield _cms_chunk(*(_nested(batch.column(name), name) for name in names))


def _nested(column: Any, name: str) -> np.ndarray:
    """A column of nested lists as one array, without a Python object for each number."""
    shape = [len(column)]
    while hasattr(column, "value_lengths"):
        lengths = np.unique(column.value_lengths().fill_null(0))
        if len(lengths) != 1:
            raise InputError(f"the lists in {name} have different lengths: {lengths.tolist()}")
        shape.append(int(lengths[0]))
        column = column.flatten()
    return np.asarray(column).reshape(shape)


def _cms_columns(present: Iterable[str]) -> list[str]:
    return [_column(present, names) for names in (_IMAGE_COLUMNS, *zip(FEATURES), ["y"])]


def _column(present: Iterable[str], names: Iterable[str]) -> str:
    spelt = {name.lower(): name for name in present}
    if found := [spelt[name.lower()] for name in names if name.lower() in spelt]:
        return found[0]
    raise InputError(f"it has no {' or '.join(names)}, only {', '.join(spelt.values())}")


def _cms_chunk(images: np.ndarray, pt: np.ndarray, mass: np.ndarray, labels: np.ndarray) -> Chunk:
    if images.ndim == 3:
        images = images[:, None]
    elif images.ndim != 4 or images.shape[1] == images.shape[3]:
        raise InputError(f"an image is {images.shape[1:]}, so its channels cannot be told")
    elif images.shape[3] < images.shape[1]:
        images = np.moveaxis(images, -1, 1)
    _check_lengths(images, pt=pt, m0=mass, y=labels)
    return Chunk(images, np.stack([pt.reshape(-1), mass.reshape(-1)], 1), labels.reshape(-1))


def _check_lengths(jets: Any, **columns: Any) -> None:
    for name, column in columns.items():
        if column.shape not in ((len(jets),), (len(jets), 1)):
            raise InputError(
                f"{name} is {column.shape}, not one number for each of {len(jets)} jets"
            )


def _parts(count: int) -> Iterator[slice]:
    return (slice(start, start + _CHUNK) for start in range(0, count, _CHUNK))

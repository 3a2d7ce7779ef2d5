"""A data set of jets. Images are mostly empty, so their lit pixels wait in a temporary file."""

import hashlib
import math
import tempfile
import weakref
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qiattn.errors import InputError
from qiattn.qvit.readers import Chunk

MAX_JETS = 5_000_000
MAX_PIXELS = 1 << 20
_TRAINING, _VALIDATION = 0.7, 0.15


class Split(NamedTuple):
    """The indices of 70%, 15% and 15% of the jets, with the labels in the same proportions."""

    training: np.ndarray
    validation: np.ndarray
    test: np.ndarray


class Jets:
    """Reads every chunk once. Memory grows by about 40 bytes a jet.

    Attributes:
        image: the channels, the height and the width that all their images have.
    """

    def __init__(self, chunks: Iterable[Chunk]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        kept: list[tuple[np.ndarray, ...]] = []
        count = 0
        for images, features, labels in chunks:
            if (count := count + len(labels)) > MAX_JETS:
                raise InputError(f"there are more than {MAX_JETS:,} jets")
            if not kept:
                self._take_shape(images.shape[1:])
            if images.shape[1:] != self.image:
                raise InputError(f"some images are {self.image}, and others {images.shape[1:]}")
            flat = images.reshape(len(images), -1)
            jet, place = np.divmod(np.flatnonzero(flat != 0), flat.shape[1])
            pixels = np.empty(len(place), self._pixel)
            pixels["place"], pixels["value"] = place, flat[jet, place]
            for name, values in (("image", pixels["value"]), ("pT or mass", features)):
                if not np.isfinite(values).all():
                    raise InputError(f"a NaN or infinite {name} is among jets up to {count}")
            if others := set(np.unique(labels).tolist()) - {0, 1}:
                raise InputError(f"labels must be 0 or 1, not {others.pop()!r}")
            self._file.write(pixels.tobytes())
            totals = flat.reshape(len(flat), self.image[0], -1).sum(2, np.float32)
            kept.append((np.bincount(jet, minlength=len(flat)), totals, features, labels))
        if not kept:
            raise InputError("there are no jets")
        counts, *columns = map(np.concatenate, zip(*kept, strict=True))
        self._ends = np.concatenate([[0], counts.cumsum()]) * self._pixel.itemsize
        self.channel_totals, self.features, self.labels = (
            torch.tensor(each, dtype=torch.float32) for each in columns
        )

    def _take_shape(self, image: tuple[int, ...]) -> None:
        if not 0 < (pixels := math.prod(image)) <= MAX_PIXELS:
            raise InputError(f"an image is {image}: it may have 1 to {MAX_PIXELS:,} values")
        self.image = image
        self._pixel = np.dtype([("place", np.min_scalar_type(pixels)), ("value", np.float32)])
        # Where each pixel goes. A jet is as likely as its mirror images, in rapidity and azimuth.
        places = np.arange(pixels).reshape(image)
        self._mirrored = np.stack([np.flip(places, axes).ravel() for axes in ((), 1, 2, (1, 2))])

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def fingerprint(self) -> str:
        """Tells whether a checkpoint was trained on these jets."""
        return hashlib.sha256(self.features.numpy().tobytes()).hexdigest()[:32]

    def inputs(
        self, indices: np.ndarray, rng: np.random.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """These jets' images and features. With ``rng``, each image is mirrored at random."""
        mirrors = np.zeros(len(indices), int) if rng is None else rng.integers(4, size=len(indices))
        images = np.zeros((len(indices), math.prod(self.image)), np.float32)
        for image, index, mirror in zip(images, indices, mirrors, strict=True):
            self._file.seek(self._ends[index])
            pixels = np.frombuffer(
                self._file.read(self._ends[index + 1] - self._ends[index]), self._pixel
            )
            image[self._mirrored[mirror, pixels["place"]]] = pixels["value"]
        return torch.from_numpy(images).view(-1, *self.image), self.features[indices]

    def split(self, seed: int) -> Split:
        """Each seed has a split of its own."""
        rng, by_label = np.random.default_rng(seed), []
        for label in (0, 1):
            own = rng.permutation(np.flatnonzero(self.labels.numpy() == label))
            cuts = np.round(len(own) * np.cumsum([_TRAINING, _VALIDATION])).astype(int)
            by_label.append(np.split(own, cuts))
            if not all(map(len, by_label[-1])):
                raise InputError(f"{len(own)} jets have label {label}: too few to split in three")
        return Split(*(np.sort(np.concatenate(parts)) for parts in zip(*by_label, strict=True)))

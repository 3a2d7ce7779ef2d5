"""The jet classifier: a vision transformer, whose head also sees the jet's pT and mass."""

import math
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from qiattn.errors import InputError
from qiattn.qvit.attention import DotProductAttention, OrthogonalAttention

#: Tracks, ECAL and HCAL, on the CMS barrel's grid.
IMAGE_SHAPE = (3, 125, 125)
FEATURES = ("pt", "m0")
#: Any image is cut into this many patches along each side, after padding if need be.
_SIDE = 5
_PATCHES = _SIDE**2
_HEAD_WIDTH = 32


@attrs.frozen(kw_only=True)
class Architecture:
    """The defaults are the paper's. ``quantum=False`` is its classical twin.

    Attributes:
        image: its channels, height and width.
    """

    quantum: bool = True
    dimension: int = 8
    heads: int = 1
    blocks: int = 1
    dropout: float = 0.5
    image: tuple[int, ...] = attrs.field(default=IMAGE_SHAPE, converter=tuple[int, ...])


class _Block(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        kind, width = OrthogonalAttention if shape.quantum else DotProductAttention, shape.dimension
        self.attend = nn.Sequential(
            nn.LayerNorm(width), kind(width, shape.heads), nn.Dropout(shape.dropout)
        )
        self.transform = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
            nn.Dropout(shape.dropout),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.attend(tokens)
        return tokens + self.transform(tokens)  # type: ignore[no-any-return]


class JetClassifier(nn.Module):
    """From images and unscaled features to the log-odds of label 1.

    It holds its own scales, so a checkpoint needs nothing beside it: see :meth:`fit_scales`.
    """

    pixel_scale: Tensor
    feature_low: Tensor
    feature_span: Tensor

    def __init__(self, architecture: Architecture = Architecture()) -> None:
        super().__init__()
        self.architecture, width = architecture, architecture.dimension
        channels, *sides = architecture.image
        self._patch = [math.ceil(side / _SIDE) for side in sides]
        self.embed = nn.Linear(channels * math.prod(self._patch), width)
        # Most pixels are seldom lit, so random weights would stay, as noise to be learned by heart.
        nn.init.zeros_(self.embed.weight)
        # The first row is the class token.
        self.positions = nn.Parameter(0.02 * torch.randn(1 + _PATCHES, width))
        self.blocks = nn.Sequential(*(_Block(architecture) for _ in range(architecture.blocks)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Sequential(
            nn.Linear(width + len(FEATURES), _HEAD_WIDTH), nn.GELU(), nn.Linear(_HEAD_WIDTH, 1)
        )
        self.register_buffer("pixel_scale", torch.ones(channels))
        self.register_buffer("feature_low", torch.zeros(len(FEATURES)))
        self.register_buffer("feature_span", torch.ones(len(FEATURES)))

    def attentions(self) -> list[Any]:
        """Each block's attention module."""
        return [block.get_submodule("attend.1") for block in self.blocks]

    def fit_scales(self, channel_totals: Tensor, features: Tensor) -> None:
        """From the training jets: each channel's mean total becomes 1, and each feature 0 to 1."""
        low, high = features.aminmax(dim=0)
        spans = channel_totals.mean(0), high - low
        self.pixel_scale, self.feature_span = (each.where(each > 0, 1) for each in spans)
        self.feature_low = low

    def forward(self, images: Tensor, features: Tensor) -> Tensor:
        image, (high, wide) = self.architecture.image, self._patch
        if images.shape[1:] != image or features.shape != (len(images), len(FEATURES)):
            raise InputError(
                f"images must be [jets, {str(image)[1:-1]}] and features [jets, 2], "
                f"not {list(images.shape)} and {list(features.shape)}"
            )
        if image[1:] != (_SIDE * high, _SIDE * wide):
            images = nn.functional.pad(images, (0, -image[2] % _SIDE, 0, -image[1] % _SIDE))
        patches = images.unfold(2, high, high).unfold(3, wide, wide).permute(0, 2, 3, 1, 4, 5)
        # Scaling the weights, and not the images, is a hundredth of the work.
        weight = self.embed.weight / self.pixel_scale.repeat_interleave(high * wide)
        tokens = nn.functional.linear(patches.reshape(len(images), _PATCHES, -1), weight)
        tokens = nn.functional.pad(tokens + self.embed.bias, (0, 0, 1, 0)) + self.positions
        summary = self.norm(self.blocks(tokens)[:, 0])
        scaled = (features - self.feature_low) / self.feature_span
        return self.head(torch.cat([summary, scaled], -1))[:, 0]  # type: ignore[no-any-return]

"""Keeping a backward pass within float16's narrow range."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qiattn.errors import InputError

# Powers of two, so that scaling rounds nothing.
_FIRST_FLOAT16_SCALE, _BACK_OFF = 2.0**24, 4


class LossScale:
    """Multiplies a loss by nearly as much as its gradients can bear, so that few round to zero.

    torch's ``GradScaler`` skips a batch that overflows. Calibration has too few batches to lose
    any, so this repeats the batch with a smaller scale.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        # The other types have float32's range, and need no scale.
        self._scale = _FIRST_FLOAT16_SCALE if dtype == torch.float16 else 1.0

    def unscaled(self, backward: Callable[[float], Sequence[Tensor]]) -> list[Tensor]:
        """``backward(scale)`` gives float32 gradients of a loss times ``scale``. This undoes it."""
        while True:
            gradients = backward(self._scale)
            if all(each.isfinite().all() for each in gradients):
                return [each / self._scale for each in gradients]
            if self._scale <= 1:
                raise not_finite("gradients", self._dtype)
            self._scale /= _BACK_OFF


def not_finite(what: str, dtype: torch.dtype) -> InputError:
    """The error for a model whose losses or gradients are infinite or NaN."""
    advice = ": try --dtype bfloat16, which has a wider range" if dtype == torch.float16 else ""
    name = str(dtype).removeprefix("torch.")
    return InputError(f"the model's {what} are not finite in {name}{advice}")

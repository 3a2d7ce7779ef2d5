"""What counts as an array of logits, and as a mask within one."""

import numpy as np
from numpy.typing import ArrayLike

from qiattn.errors import InputError

#: A logit more than this far below its row's largest is a mask, as -inf is.
MASK_GAP = 1024.0


def check_logits(logits: ArrayLike) -> np.ndarray:
    """Return ``logits`` as an array, or raise an :class:`InputError` that says what is wrong."""
    try:
        array = np.asarray(logits)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"logits must be a rectangular array of numbers: {error}") from error
    if array.dtype.kind not in "fiu":
        raise InputError(f"logits must be real numbers, not {array.dtype}")
    if array.ndim == 0:
        raise InputError("logits must have at least one axis, not be a scalar")
    if array.size == 0:
        raise InputError(f"logits are empty: their shape is {array.shape}")
    usable = array < np.inf
    if not usable.all():
        index = tuple(int(i) for i in np.unravel_index(usable.argmin(), array.shape))
        *row, position = index
        name = tuple(row) if len(row) > 1 else sum(row)
        kind = "NaN" if np.isnan(array[index]) else "+inf"
        raise InputError(f"row {name} has a {kind} logit at position {position}")
    return array

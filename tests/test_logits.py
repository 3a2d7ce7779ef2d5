import numpy as np
import pytest

from qiattn import InputError
from qiattn.logits import check_logits


@pytest.mark.parametrize(
    ("logits", "message"),
    [
        ([0, np.nan], "row 0 has a NaN logit at position 1"),
        ([[0, 0], [np.inf, 0]], r"row 1 has a \+inf logit at position 0"),
        ([[[0]], [[np.nan]]], r"row \(1, 0\) has a NaN"),
        ([], "empty"),
        (np.zeros((0, 4)), "empty"),
        (1.0, "scalar"),
        (["a"], "real numbers"),
        ([1j], "real numbers"),
        ([[1.0], [1.0, 2.0]], "rectangular"),
    ],
)
def test_bad_logits_are_named(logits, message):
    with pytest.raises(InputError, match=message):
        check_logits(logits)


def test_masks_and_integers_pass():
    assert check_logits([1, -np.inf]).tolist() == [1, -np.inf]
    assert check_logits([[1, 2]]).tolist() == [[1, 2]]

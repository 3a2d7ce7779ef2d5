import numpy as np
import pytest

from qiattn import InputError
from qiattn.logits import check_logits, to_binary16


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
        ([10**400], "too large"),
    ],
)
def test_bad_logits_are_named(logits, message):
    with pytest.raises(InputError, match=message):
        check_logits(logits)


def test_masks_and_integers_pass():
    assert check_logits([1, -np.inf]).tolist() == [1, -np.inf]
    assert check_logits([[1, 2]]).tolist() == [[1, 2]]


def test_every_binary16_pattern_is_judged_rightly():
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    bad = np.isnan(values) | np.isposinf(values)
    check_logits(values[~bad])
    for value in values[bad]:
        with pytest.raises(InputError, match="at position 1"):
            check_logits(np.array([-np.inf, value, 1], np.float16))


def test_conversion_rounds_as_numpy_does_around_every_tie():
    halves = np.arange(0x8000, 0xFC00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[1:] + halves[:-1]) / 2
    far = -(np.float32(2) ** np.arange(-149, 128, dtype=np.float32))
    values = np.concatenate(
        [halves[1:], ties, np.nextafter(ties, 0), np.nextafter(ties, -np.inf), far, [-np.inf]]
    ).astype(np.float32)
    rows = np.stack([np.zeros_like(values), values], axis=1)
    expected = np.where(rows < -1024, -np.inf, rows).astype(np.float16)
    np.testing.assert_array_equal(to_binary16(rows).view(np.uint16), expected.view(np.uint16))

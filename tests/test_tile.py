import numpy as np
import pytest

from qiattn import Config, DeviceError, tile
from qiattn.settings import quantise

LENGTHS = np.array([1, 3])
REPLY = np.array([0x3C00, 0, 0x0005, 0, 0x3800, 0x3400, 0x3400, 0, 0x0182, 0], np.uint16)


def test_a_request_word_by_word():
    rows = np.array([[1, -np.inf, -np.inf], [2, 3, 4]], np.float16)
    words = tile.pack(rows, LENGTHS, quantise(Config()), lanes=2).tolist()
    assert words[:5] == [0xFE51, 0x0101, 2, 0x0200, 0x0204]
    assert words[6:16] == [0x186F, 1, 0xB333, 0, 0x7550, 0, 0xB6DB, 5, 0, 0]
    assert words[16:] == [1, 0, 0x3C00, 0xFC00, 3, 0, 0x4000, 0x4200, 0x4400, 0]


def test_a_reply_word_by_word():
    probs, status = tile.unpack(REPLY, LENGTHS, lanes=2)
    assert probs.tolist() == [[1, 0, 0], [0.5, 0.25, 0.25]]
    assert {name: field.tolist() for name, field in status.items()} == {
        "steps": [5, 2],
        "reverse": [0, 1],
        "bad_logit": [0, 1],
        "fault": [0, 0],
    }


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (REPLY[:4], "has 8 bytes, not 20"),
        (REPLY[:0], "has 0 bytes"),
        (np.array([0, 0, tile.STATUS.encode(fault=3), 0], np.uint16), "TLAST came before"),
    ],
)
def test_a_short_or_faulty_reply_is_an_error(reply, message):
    with pytest.raises(DeviceError, match=message):
        tile.unpack(reply, LENGTHS, lanes=2)


def test_a_field_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match="steps=128 does not fit"):
        tile.HEADER.encode(steps=128)

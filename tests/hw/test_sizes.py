import pytest

from qiattn.errors import InputError
from qiattn.geometry import Geometry
from qiattn_hw.sizes import Sizes


@pytest.mark.parametrize("name", ["buffer_beats", "slack_beats", "rows_in_flight"])
@pytest.mark.parametrize("size", [-4, 1, 24, 4.0])
def test_a_size_that_addresses_cannot_wrap_round_is_refused(name, size):
    with pytest.raises(InputError, match=f"{name} must be a power of two"):
        Sizes(**{name: size})


def test_a_buffer_must_hold_the_longest_row():
    Sizes(geometry=Geometry(lanes=2, max_row=8), buffer_beats=4, slack_beats=0)
    with pytest.raises(InputError, match="cannot hold a row of 9"):
        Sizes(geometry=Geometry(lanes=2, max_row=9), buffer_beats=4)

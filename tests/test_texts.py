import re

from qiattn.texts import thinned

LINES = 1_000_000
LONG = "".join(f"<{number}>\n" for number in range(LINES))


def test_a_text_of_usual_length_is_left_whole():
    assert thinned(LONG[:2_000_000], 100) == LONG[:2_000_000]
    assert thinned(LONG, LINES) == LONG


def test_a_long_text_gives_excerpts_from_all_through_it_and_none_twice():
    excerpts = thinned(LONG, 100)
    numbers = [int(each) for each in re.findall(r"<(\d+)>", excerpts)]
    assert len(excerpts) < len(LONG) / 4
    assert numbers == sorted(set(numbers))
    assert {10 * number // LINES for number in numbers} == set(range(10))

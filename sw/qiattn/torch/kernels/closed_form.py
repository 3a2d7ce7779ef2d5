"""The closed form of docs/operator.md, whose letters it uses.

These functions run on Python's numbers, on torch's tensors, and inside the kernels. So they use
nothing but arithmetic: a choice between two values is a product with a comparison.
"""

from typing import Any, NamedTuple


class Head(NamedTuple):
    """One head's settings, as numbers or as tensors. A row of the kernels' table, in order.

    Attributes:
        steps: the most steps to take.
        direction: 1 for fixed steps, and -1 for reversed ones.
        must_rise: 1 if the steps stop when the marked amplitudes stop rising, and else 0.
        guarded: 1 if the steps go in pairs and keep to the budget, and else 0.
        relative: 1 for the relative oracle, and 0 for the absolute one.
    """

    steps: Any
    direction: Any
    must_rise: Any
    guarded: Any
    relative: Any
    threshold: Any
    weight: Any
    budget: Any


def least_marked(z: Any, head: Head) -> Any:
    """The ``u²`` from which a position is marked."""
    return head.threshold * (head.relative + (1 - head.relative) * z)


def walk(sums: Any, head: Head, most: int, is_one_row: Any) -> Any:
    """What the steps add to each marked amplitude and to each other one, and how many ran.

    ``sums`` is n, k, Z, A and B. Among several rows, those that stop early are frozen instead of
    leaving the loop, so that nothing waits on a GPU.
    """
    n, k, z, first_marked, rest = sums
    unconditional, unguarded = head.must_rise == 0, head.guarded == 0
    # With every position marked a pair of steps changes nothing; rounding must not call it a rise.
    going = (k > 0) & ((k < n) | unconditional)
    marked = head.direction * first_marked
    before, a, b = marked, 0 * marked, 0 * marked
    shift_marked, shift_rest, steps = a, a, a
    per_position, per_mass = 2 / n, head.weight / z
    for taken in range(1, most + 1):
        twice_mean = (rest - marked) * per_position
        marked, rest = marked + k * twice_mean, (n - k) * twice_mean - rest
        a, b = twice_mean + a, twice_mean - b
        if is_one_row and unconditional and taken < most:
            continue
        odd = taken % 2
        mid_pair, decides = head.guarded * odd != 0, head.guarded * odd == 0
        affordable = unguarded | (per_mass * a * (2 * first_marked + k * a) <= head.budget)
        allowed = unconditional | mid_pair | ((marked > before) & affordable)
        going = going & allowed & (taken <= head.steps)
        if is_one_row and not going:
            break
        before = marked * decides + before * mid_pair
        kept = going & decides
        shift_marked = shift_marked + kept * (head.direction * a - shift_marked)
        shift_rest = shift_rest + kept * ((1 - 2 * odd) * b - shift_rest)
        steps = steps + kept * (head.direction * taken - steps)
    return shift_marked, shift_rest, steps


def blend(c: Any, weight: Any) -> Any:
    """The shift and floor that make a probability ``((u + shift)² + floor) / z``.

    As a sum of squares, rounding cannot make it negative.
    """
    return weight * c, weight * (1 - weight) * c * c


def gradient_terms(
    sums: Any, shifts: Any, dots: Any, head: Head, most: int, is_one_row: Any
) -> Any:
    """A row's gradient of its weight, and the ``mean`` and both ``via`` that :func:`slope` takes.

    ``shifts`` is what :func:`walk` gave. With ``g`` the gradient of the probabilities, ``dots`` is
    the sums of ``g`` and ``g u`` over the marked positions, both over the others, and that of
    ``g u²`` over all.
    """
    n, k, z, _, _ = sums
    c_marked, c_rest, taken = shifts
    g_marked, gu_marked, g_rest, gu_rest, guu = dots
    pull_marked, pull_rest = gu_marked + c_marked * g_marked, gu_rest + c_rest * g_rest
    moved = (c_marked * (gu_marked + pull_marked) + c_rest * (gu_rest + pull_rest)) / z
    # The shifts are linear in A and B, so taking the same steps from each alone gives the slopes.
    zero = 0 * n
    same = Head(head.direction * taken, head.direction, zero, zero, zero, zero, zero, zero)
    by_marked = walk((n, k, z, zero + 1, zero), same, most, is_one_row)
    by_rest = walk((n, k, z, zero, zero + 1), same, most, is_one_row)
    via_marked = head.weight * (pull_marked * by_marked[0] + pull_rest * by_marked[1])
    via_rest = head.weight * (pull_marked * by_rest[0] + pull_rest * by_rest[1])
    return moved, guu / z + head.weight * moved, via_marked, via_rest


def slope(g: Any, u: Any, shift: Any, mean: Any, via: Any) -> Any:
    """The gradient of a logit, times Z. ``shift`` is from :func:`blend`."""
    return (g * (u + shift) - u * mean + via) * u

import numpy as np
import pytest

from qiattn import open_backend
from qiattn.backends import Backend
from qiattn.backends.tap import Tap

# So a member that is added to Backend fails here until the tap passes it on.
PASSED_ON = sorted(
    {name for name in vars(Backend) if not name.startswith("_")}
    - {"run", "run_with_status", "close", "recipe"}
)


@pytest.mark.parametrize("name", PASSED_ON)
def test_it_describes_itself_as_the_backend_behind_it_now_does(name):
    backend, answer = open_backend("model"), object()
    tap, is_method = Tap(backend), callable(getattr(backend, name))
    setattr(backend, name, (lambda **_: answer) if is_method else answer)
    assert (getattr(tap, name)() if is_method else getattr(tap, name)) is answer


def test_observers_see_each_answer_and_closing_leaves_the_backend_open():
    backend, seen, rows = open_backend("model"), [], np.arange(6.0).reshape(2, 3)
    with Tap(backend, lambda rows, config, result: seen.append(result.probs.tolist())) as tap:
        assert [tap.run(rows).tolist()] == seen
    assert [backend.run(rows).tolist()] == seen

import json

import attrs
import numpy as np
import pytest

from qiattn import Config, InputError


def test_the_paper_setting_is_the_defaults_in_fixed_order():
    shared = {"iterations": 5, "threshold": 0.3, "weight": 0.7, "budget": 1 / 32, "seed": 0}
    assert Config() == Config(**shared, order="guarded", oracle="absolute")
    assert Config.paper() == Config(order="fixed")
    assert Config.paper(iterations=3) == Config(order="fixed", iterations=3)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        (name, value)
        for name, values in {
            "iterations": [-1, 128, 2.0, True, "5"],
            "threshold": [0, 1.01, float("nan"), None],
            "weight": [-0.1, 1.1, float("nan")],
            "budget": [-0.1, float("inf")],
            "order": ["best", 0],
            "oracle": ["Absolute"],
            "seed": [-1, 0.5],
        }.items()
        for value in values
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(InputError, match=f"^{name} must be") as caught:
        Config(**{name: value})
    assert isinstance(caught.value, ValueError)


def test_the_ends_of_each_range_are_allowed():
    assert Config(iterations=0, weight=0, budget=0).signed_steps == 0
    assert Config(iterations=127, threshold=1, weight=1, budget=1).signed_steps == 127


def test_settings_cannot_change():
    with pytest.raises(AttributeError):
        Config().iterations = 1


def test_numpy_scalars_become_plain_numbers():
    config = Config(iterations=np.int8(127), weight=np.float16(0.5), order="reversed")
    assert config.signed_steps == -127
    assert Config(**json.loads(json.dumps(attrs.asdict(config)))) == config


@pytest.mark.parametrize("seed", range(4))
def test_the_shuffled_schedule_comes_from_the_seed(seed):
    draws = np.random.default_rng(seed).integers(0, 2, 9)
    config = Config(order="shuffled", iterations=9, seed=seed)
    assert config.schedule() == (draws == 1).tolist()
    assert config.signed_steps == (draws == 0).sum() - (draws == 1).sum()

"""Gradients and losses at the two ends of float16's range."""

import pytest
import torch

from qiattn import InputError
from qiattn.placement import Placement
from qiattn.quality.calibrate import calibrate
from qiattn.quality.evaluate import score
from qiattn.quality.loss_scale import LossScale
from qiattn.quality.windows import cut_windows
from qiattn.texts import STORY
from qiattn.torch.huggingface.language_model import LanguageModel


def gradient_through_float16(slope):
    weight = torch.ones(1, requires_grad=True)

    def backward(scale):
        return torch.autograd.grad(weight.half().float() * slope * scale, weight)

    return LossScale(torch.float16).unscaled(backward)[0].item()


@pytest.mark.parametrize("slope", [1e-10, 1.0, 6e4])
def test_small_and_large_gradients_survive(slope):
    assert gradient_through_float16(slope) == pytest.approx(slope, rel=1e-3, abs=0)


def test_a_gradient_that_overflows_unscaled_is_named():
    with pytest.raises(InputError, match=r"gradients are not finite in float16: try .* bfloat16"):
        gradient_through_float16(1e5)


def test_a_model_that_overflows_is_named(tiny_language_model):
    model = LanguageModel(tiny_language_model, Placement(dtype="float16")).model
    model.lm_head.weight.detach().mul_(3e4)
    with pytest.raises(InputError, match="losses are not finite in float16"):
        score(model, torch.arange(32)[None])


def test_float16_learns_the_plan_that_float32_does(tiny_language_model):
    def learned(dtype):
        loaded = LanguageModel(tiny_language_model, Placement(dtype=dtype))
        windows = cut_windows(loaded, STORY * 8, 64, 128, least=8)
        (heads,) = calibrate(loaded.model, "tiny", windows)[0].layers.values()
        return [head.weight for head in heads]

    expected = learned("float32")
    assert max(expected) > 0
    assert learned("float16") == pytest.approx(expected, rel=0.02)

"""The host's side of an offload: the conversion in torch, and when tiles are made."""

import numpy as np
import pytest
import torch

import qiattn
from other_device import Remote, other_device
from qiattn import Config, InputError, tile
from qiattn.backends.tiled import TiledBackend
from qiattn.geometry import Geometry
from qiattn.logits import to_binary16
from qiattn.torch.attention import offload


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("keys", [9, 3000])
def test_torch_converts_to_the_same_bits_as_numpy(dtype, keys):
    scales = np.logspace(-9, 3, 100)[:, None]
    logits = torch.tensor(np.random.default_rng(0).normal(size=(100, keys)) * scales).to(dtype)
    logits[0] = -torch.inf
    logits[1, 4:] = torch.finfo(dtype).min
    logits[2] = -1024
    logits[2, :2] = torch.tensor([0, -1024.0001])
    expected = to_binary16(logits.float().numpy())
    assert offload.to_binary16(logits).numpy().tobytes() == expected.tobytes()


@pytest.mark.parametrize(("bad", "name"), [(torch.nan, "NaN"), (torch.inf, r"\+inf")])
def test_a_bad_logit_in_a_tensor_is_named(bad, name):
    logits = torch.tensor([[0, 1, 2], [0, 1, bad]])
    with pytest.raises(InputError, match=f"row 1 has a {name} logit at position 2"):
        offload.offloaded_softmax(logits, Config(), qiattn.open_backend("model"))


def test_a_tensor_takes_settings_for_each_head():
    logits = torch.randn(2, 2, 3, 20, generator=torch.Generator().manual_seed(0)) * 3
    configs, backend = (Config.paper(), Config(iterations=0)), qiattn.open_backend("model")
    probs = offload.offloaded_softmax(logits, configs, backend)
    assert probs.dtype == torch.float32
    np.testing.assert_array_equal(probs, backend.run(logits.numpy(), configs))


def test_a_gpu_makes_one_copy_each_way_through_pinned_memory(monkeypatch):
    logits = torch.randn(2, 4, 1, 20, generator=torch.Generator().manual_seed(0)).bfloat16()
    backend, pinned, copies = qiattn.open_backend("model"), [], []
    expected = offload.offloaded_softmax(logits, Config(), backend)

    class Copies(torch.overrides.TorchFunctionMode):
        """Stands in for pinned memory, and notes each copy between the two devices."""

        def __torch_function__(self, function, _types, args=(), kwargs=None):
            kwargs = dict(kwargs or {})
            if function is torch.Tensor.pin_memory or kwargs.pop("pin_memory", False):
                make = torch.clone if function is torch.Tensor.pin_memory else function
                pinned.append(make(*args, **kwargs))
                return pinned[-1]
            result = function(*args, **kwargs)
            sides = {each.is_cpu: each for each in (*args, result) if torch.is_tensor(each)}
            if len(sides) == 2:
                is_pinned = any(sides[True] is each for each in pinned)
                copies.append((result.is_cpu, is_pinned, kwargs.get("non_blocking", False)))
            return result

    monkeypatch.setattr(Remote, "is_cuda", True)
    with other_device(), Copies():
        probs = offload.offloaded_softmax(Remote(logits), Config(), backend)
    # To the CPU, pinned, and without waiting: the backend must not read logits that are on the way.
    assert copies == [(True, True, False), (False, True, True)]
    torch.testing.assert_close(probs.held, expected, rtol=0, atol=0)


def test_all_heads_go_in_one_exchange_and_equal_neighbours_share_a_tile():
    exchanges = []

    class Recorder(TiledBackend):
        tile_logits = 1000

        def exchange(self, jobs):
            exchanges.append(headers := [])
            for job in jobs:
                header = job.request[: tile.HEADER_WORDS].tobytes()
                headers.append(tile.HEADER.decode(int.from_bytes(header, "little")))
                yield np.zeros(job.reply_words, np.uint16)

    Recorder(Geometry()).run(np.zeros((2, 3, 5, 8)), [Config(), Config(), Config.paper()])
    assert [[(h["rows"], h["steps"]) for h in tiles] for tiles in exchanges] == [[(20, 4), (10, 5)]]

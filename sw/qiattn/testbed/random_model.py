"""The paper's models with random weights, for timing them with no download."""

from pathlib import Path
from typing import Any

import torch
from distributed.system import MEMORY_LIMIT
from transformers import AutoConfig, AutoModelForCausalLM

from qiattn.errors import InputError
from qiattn.placement import Placement
from qiattn.progress import notice
from qiattn.testbed.shapes import SHAPES
from qiattn.testbed.workloads import Workload
from qiattn.torch.devices import checked_device

# What the published configs say besides SHAPES. Phi-3-mini has no sliding window here, like its
# 128K release: the 4K release's window would hide most of a long context.
_CONFIGS: dict[str, dict[str, Any]] = {
    "tinyllama": {"model_type": "llama", "intermediate_size": 5632, "vocab_size": 32000},
    "phi-3-mini": {"model_type": "phi3", "intermediate_size": 8192, "vocab_size": 32064},
    "llama-2-7b": {"model_type": "llama", "intermediate_size": 11008, "vocab_size": 32000},
}


def is_preset(name: str) -> bool:
    """Whether it names one of the paper's models. A folder of that name comes first."""
    return name.lower() in _CONFIGS and not Path(name).is_dir()


class RandomModel:
    """One of the paper's models, made on its device.

    It is refused if its weights and that many ``caches`` of the workload's size cannot fit.
    """

    #: Rotary positions need no table, so only memory limits the context.
    context = None

    def __init__(
        self, name: str, placement: Placement, workload: Workload, caches: int = 1
    ) -> None:
        self.name = name.lower()
        device, dtype = checked_device(placement.device), getattr(torch, placement.dtype)
        needed, room = least_bytes(self.name, dtype, workload, caches), _room_on(device)
        if needed > room:
            raise InputError(
                f"{self.name} in {placement.dtype} needs {needed / 2**30:,.1f} GiB for its weights "
                f"and cache, and {device} has {room / 2**30:,.1f} GiB"
            )
        torch.manual_seed(0)
        with notice(f"Making {self.name} with random weights"):
            self.model = build(self.name, device, dtype)

    def token_ids(self, text: str) -> list[int]:
        """There is no tokenizer, so each byte stands for a token."""
        return list(text.encode())


def build(name: str, device: torch.device, dtype: torch.dtype) -> Any:
    """A preset's model. Its weights are never on another device, or of a wider type."""
    shape = SHAPES[name]
    config = AutoConfig.for_model(
        **_CONFIGS[name],
        hidden_size=shape.width,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.key_heads,
        rms_norm_eps=1e-5,
    )
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def least_bytes(name: str, dtype: torch.dtype, workload: Workload, caches: int = 1) -> int:
    """The memory of the weights, and of that many requests' caches. Activations come on top."""
    weights: int = build(name, torch.device("meta"), dtype).num_parameters()
    tokens = caches * workload.batch * (workload.prompt_tokens + workload.new_tokens)
    return int(weights + SHAPES[name].cached_numbers(tokens)) * dtype.itemsize


def _room_on(device: torch.device) -> int:
    """A GPU's free memory. For the CPU it is all the machine's, or its container's limit."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else MEMORY_LIMIT

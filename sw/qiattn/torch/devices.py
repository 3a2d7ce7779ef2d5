"""Finding the device that a user names, and waiting for it."""

import torch

from qiattn.errors import InputError
from qiattn.placement import Placement


def checked_device(name: str) -> torch.device:
    """The device called ``cpu``, ``cuda`` or ``cuda:N``, or an error that says why it is absent."""
    placement = Placement(device=name)
    if placement.is_gpu:
        number, count = int(placement.device.partition(":")[2] or 0), torch.cuda.device_count()
        if not torch.backends.cuda.is_built():
            raise InputError(f"cannot use {name}: torch {torch.__version__} was built without CUDA")
        if not torch.cuda.is_available():
            raise InputError(f"cannot use {name}: torch finds no GPU, or no driver that it can use")
        if number >= count:
            raise InputError(f"cannot use {name}: the last GPU here is cuda:{count - 1}")
    return torch.device(placement.device)


def gpu_name(device: torch.device) -> str | None:
    """The product's name, or None if the device is no GPU."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else None


def wait_for(device: torch.device) -> None:
    """Return once the device has done all its work. A call to a GPU only queues the work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)

"""Where a command's model runs, and in which type. Nothing here needs torch."""

import re

import attrs

from qiattn.errors import InputError

DTYPES = ("float32", "float16", "bfloat16")


def _device_name(name: str) -> str:
    plain = name.strip().lower()
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]*))?", plain):
        raise InputError(f"unknown device {name!r}: give cpu, cuda, or cuda:N for GPU number N")
    return plain


@attrs.frozen
class Placement:
    """A device and a floating-point type, by torch's names for them.

    Only the spelling is checked, because the device may be on a cluster's worker.
    """

    device: str = attrs.field(default="cpu", converter=_device_name)
    dtype: str = attrs.field(default="float32", validator=attrs.validators.in_(DTYPES))

    @property
    def is_gpu(self) -> bool:
        """Whether the device is a CUDA one."""
        return self.device != "cpu"


#: The CPU, in float32.
DEFAULT_PLACEMENT = Placement()


def in_words(device: str, dtype: str, gpu: str | None = None) -> str:
    """For example, ``cuda (NVIDIA H100) in float16``."""
    return f"{device} ({gpu}) in {dtype}" if gpu else f"{device} in {dtype}"

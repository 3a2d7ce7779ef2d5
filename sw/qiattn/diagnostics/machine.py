"""What this machine has. Reports are made to be shared, so they hold no host name or path."""

import os
import platform
from importlib import metadata

from qiattn import __version__

_PACKAGES = (
    *("numpy", "cryptography", "pynq", "torch", "triton", "transformers"),
    *("amaranth", "cocotb", "matplotlib"),
)


def describe_machine() -> dict[str, str]:
    """The versions of qiattn, Python and the system, and the processor."""
    return {
        "qiattn": __version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "processor": f"{os.cpu_count()} x {platform.machine()}",
    }


def package_versions() -> dict[str, str | None]:
    """The version of each package that some part of qiattn uses, or None. Nothing is imported."""
    return {
        name: next((found.version for found in metadata.distributions(name=name)), None)
        for name in _PACKAGES
    }


def describe_host() -> dict[str, str | None]:
    """Both of those, as a run records them."""
    return describe_machine() | package_versions()

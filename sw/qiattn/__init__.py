"""QI-Attn: softmax followed by amplitude amplification of its largest probabilities."""

from qiattn.backends import open_backend
from qiattn.config import Config
from qiattn.errors import DeviceError, InputError, MissingToolError, QiattnError
from qiattn.plan import Plan
from qiattn.reference import reference
from qiattn.search import Search

__version__ = "0.1.0"

__all__ = [
    "Config",
    "DeviceError",
    "InputError",
    "MissingToolError",
    "Plan",
    "QiattnError",
    "Search",
    "__version__",
    "open_backend",
    "reference",
]

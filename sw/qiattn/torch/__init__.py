"""QI-Attn in PyTorch: a softmax for tensors, and a switch for Hugging Face models."""

from qiattn.torch.softmax import qi_softmax
from qiattn.torch.switch import disable, enable

__all__ = ["disable", "enable", "qi_softmax"]

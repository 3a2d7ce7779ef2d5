"""QI-Attn in PyTorch: a softmax and an attention for tensors, and a switch for models."""

from qiattn.errors import needing

with needing("torch", __name__):
    from qiattn.torch.attention import scaled_dot_product_attention
    from qiattn.torch.softmax import qi_softmax
    from qiattn.torch.switch import disable, enable

__all__ = ["disable", "enable", "qi_softmax", "scaled_dot_product_attention"]

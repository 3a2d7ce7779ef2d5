"""QI-Attn in PyTorch: a softmax and an attention for tensors, and a switch for models."""

from qiattn.errors import needing

with needing("torch", __name__):
    from qiattn.torch.attention.functional import scaled_dot_product_attention
    from qiattn.torch.attention.softmax import qi_softmax
    from qiattn.torch.huggingface.switch import disable, enable

__all__ = ["disable", "enable", "qi_softmax", "scaled_dot_product_attention"]

"""Small random models of several families."""

import torch
import transformers as hf

# Large weights give peaked attention, so that rows are amplified.
SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
DECODERS = {
    "llama": {"num_key_value_heads": 2},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True},
    "mistral": {"num_key_value_heads": 1, "sliding_window": 4},
    "phi3": {"num_key_value_heads": 2, "sliding_window": 6},
    "qwen2": {
        "num_key_value_heads": 2,
        "use_sliding_window": True,
        "sliding_window": 4,
        "max_window_layers": 1,
    },
    "gemma2": {"num_key_value_heads": 2, "head_dim": 8, "attn_logit_softcapping": 0.5},
}


def build(kind="llama", auto=hf.AutoModelForCausalLM, attention="eager", **settings):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(kind, **SIZES | DECODERS.get(kind, {}) | settings)
    return auto.from_config(config, attn_implementation=attention).eval()


def padded(ids, side):
    mask = torch.ones_like(ids)
    mask[0, {"none": slice(0), "left": slice(3), "right": slice(-3, None)}[side]] = 0
    return {"input_ids": ids, "attention_mask": mask}

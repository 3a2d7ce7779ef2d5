"""What QI-Attn does to a language model's perplexity, and settings that improve it."""

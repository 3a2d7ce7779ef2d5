"""What QI-Attn does to a language model's predictions, and settings that improve them."""

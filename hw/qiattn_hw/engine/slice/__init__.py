"""What the engine has four of. A slice serves one query head, or two in turn."""

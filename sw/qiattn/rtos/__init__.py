"""The host's side of the μT-Kernel firmware: the shared ring, and the C headers."""

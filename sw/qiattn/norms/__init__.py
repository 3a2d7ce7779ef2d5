"""The norms that decide how fast a quantum transformer could be, measured on real models."""

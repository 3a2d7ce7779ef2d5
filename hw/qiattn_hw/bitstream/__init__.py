"""The PYNQ overlay, built with Vivado: ``make bitstream``."""

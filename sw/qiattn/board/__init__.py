"""The core on a PYNQ board: what the block design looks like, and its driver."""

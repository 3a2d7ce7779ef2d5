"""The core and the engine on a PYNQ board: what the block design looks like, and its driver."""

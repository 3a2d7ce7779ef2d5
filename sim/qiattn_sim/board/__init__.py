"""A simulated PYNQ board, on which the real ``pynq`` package and the unchanged driver run."""

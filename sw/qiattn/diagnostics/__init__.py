"""Checking and timing a backend, for `qiattn doctor` and the notebooks."""

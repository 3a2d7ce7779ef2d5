"""Grids of settings and sizes, measured point by point. docs/sweeps.md describes them."""

"""Attention itself: what a layer asks for, its masks, and the ways of computing it."""

"""Stored runs, and the sections and plots in which every study shows what it found."""

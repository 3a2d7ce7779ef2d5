"""The four passes over a row: maximum, exponential, marking and output."""

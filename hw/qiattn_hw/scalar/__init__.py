"""The work done once for each row, between the passes."""

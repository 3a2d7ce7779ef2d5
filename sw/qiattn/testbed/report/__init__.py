"""``qiattn report``: stored runs as one page, a terminal summary, and advice."""

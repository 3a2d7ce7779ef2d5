"""Settings for the whole suite."""

import os

from hypothesis import settings

# Seeded, so that a failure repeats. HYPOTHESIS_PROFILE=thorough searches afresh and for longer.
settings.register_profile("quick", max_examples=50, derandomize=True, deadline=None)
settings.register_profile("thorough", max_examples=2000, deadline=None)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

"""``python -m qiattn`` is the ``qiattn`` command."""

from qiattn.cli import run

run()

"""``python -m qiattn`` is the ``qiattn`` command."""

from qiattn.cli import main

main(prog_name="qiattn")

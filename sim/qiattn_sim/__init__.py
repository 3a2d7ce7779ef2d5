"""The Verilated core, as the ``rtl`` backend."""

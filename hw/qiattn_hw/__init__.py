"""The core, in Amaranth. :func:`qiattn_hw.verilog.generate` turns it into Verilog."""

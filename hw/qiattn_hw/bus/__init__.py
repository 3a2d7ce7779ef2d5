"""The three AXI interfaces."""

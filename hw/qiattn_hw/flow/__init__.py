"""Registers, tables and buffers that move rows from one pass to the next."""

"""Pipelined arithmetic. Each block has a stated latency and a twin in ``qiattn.fixed``."""

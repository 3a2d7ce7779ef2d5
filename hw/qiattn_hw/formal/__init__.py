"""Proofs of the handshakes and the flow control: `python -m qiattn_hw.formal`."""

"""A backend over the network: ``qiattn serve`` and its ``tcp://`` client, on ZeroMQ."""

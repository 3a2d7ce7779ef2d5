"""The firmware on a stand-in for its kernel, in virtual time."""

"""A backend for other processes and machines: the server, its client, and their protocol."""

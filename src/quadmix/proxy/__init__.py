"""Proxy models: their spec, the back end that trains them, and their checkpoints."""

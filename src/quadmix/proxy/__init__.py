"""Proxy models: their shape, training and scoring."""

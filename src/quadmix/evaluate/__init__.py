"""Scoring a model on a validation set."""

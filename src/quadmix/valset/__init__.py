"""Validation sets: the targets that a recipe is chosen for."""

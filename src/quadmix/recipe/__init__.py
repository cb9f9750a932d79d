"""Recipes: merge, rank and sample, and the budget."""

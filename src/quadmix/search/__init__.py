"""Finding the best recipe, and checking it against baselines."""

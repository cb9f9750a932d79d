"""The recipe: its file, its three equations (merge, rank, sample), and its scaling to a token budget."""

"""Apply a recipe to documents: to a pool in memory, or streamed over a corpus of any size."""

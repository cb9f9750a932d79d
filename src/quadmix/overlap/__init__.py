"""Finding text that is shared with a benchmark's items."""

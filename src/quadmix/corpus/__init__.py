"""Reading and indexing a corpus."""

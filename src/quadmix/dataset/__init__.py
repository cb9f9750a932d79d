"""Writing a selection as files that a trainer reads."""

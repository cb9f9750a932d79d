"""Measuring a model: its loss on a validation set, and its accuracy on CORE or on the user's questions."""

"""Regression and search on tables of runs that were trained elsewhere."""

"""Domains and quality scores for a corpus that has only text."""

"""Shortening an embedding by joining similar rows."""

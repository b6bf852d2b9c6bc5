"""Merging: a planner for each kind of input."""

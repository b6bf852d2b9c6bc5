"""Consensus-Weighted Blending on arrays. Nothing here opens a model file."""

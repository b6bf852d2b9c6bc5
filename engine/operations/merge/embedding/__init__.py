"""Merging embeddings."""

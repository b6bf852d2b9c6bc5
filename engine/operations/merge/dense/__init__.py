"""Merging checkpoints, diffusion models and text encoders."""

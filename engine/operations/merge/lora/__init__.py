"""Merging LoRAs."""

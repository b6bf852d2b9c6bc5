"""Extracting a LoRA from a fine-tune and its base."""

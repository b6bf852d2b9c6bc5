"""LoRA files: their spellings, scales and layer names. Nothing here blends."""

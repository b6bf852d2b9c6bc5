"""Adding LoRAs to a model's weights."""

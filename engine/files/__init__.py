"""Safetensors files: headers, models on disk, what they hold, reading and publishing."""

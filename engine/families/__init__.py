"""The model families: how each is recognised, and the names that its layers go by."""

"""The merge methods. `registry.py` lists them."""

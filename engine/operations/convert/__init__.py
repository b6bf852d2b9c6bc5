"""One file in, one out."""

"""Dtypes, vector kernels, conversion and low-rank algebra: nothing about any one method."""

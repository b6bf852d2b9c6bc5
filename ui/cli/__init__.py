"""The `consensus` command."""

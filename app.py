"""Serves Consensus Studio from a checkout."""

from ui.web.server import launch

if __name__ == "__main__":
    launch()

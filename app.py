"""Serves Consensus Studio from a checkout, or as a Hugging Face Space."""

import sys

from engine.errors import StudioError
from ui.web.server import launch

if __name__ == "__main__":
    try:
        launch()
    except StudioError as error:
        sys.exit(f"Error: {error}")

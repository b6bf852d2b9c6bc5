"""All that people touch: the command line and the web app."""

"""Requests, the planners that turn them into plans, and the one executor."""

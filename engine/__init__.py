"""The engine behind every tab and command: files, mathematics, plans and reports."""

VERSION = "0.2.0"

"""Errors, console output, files, URLs, and image and GPU primitives."""

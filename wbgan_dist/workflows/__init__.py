"""The implementations of commands that combine several packages."""

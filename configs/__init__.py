"""Presets: see `wbgan presets`."""

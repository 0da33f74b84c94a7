"""Settings, presets, image shapes and plug-ins."""

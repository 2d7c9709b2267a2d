"""The registry, presets and reference texts."""

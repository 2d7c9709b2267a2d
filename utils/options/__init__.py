"""From flags, config files and overrides to one request."""

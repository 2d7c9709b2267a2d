"""What this machine and its Python environments have."""

"""Planning, storage, downloads and presentation."""

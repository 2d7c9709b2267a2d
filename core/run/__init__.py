"""Code that runs in the parent, which never imports a runtime."""

"""Listing and deleting runs and the cache. Only files that Veribench wrote are ever touched."""

"""What every other package uses: errors, warnings, files, the cache, and the names of precisions and providers."""

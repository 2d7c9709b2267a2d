"""Runs the matrix on a Slurm cluster, whose nodes must share a file system with the submitting host."""

"""Running the matrix on a Slurm cluster, which must share the submitter's files."""

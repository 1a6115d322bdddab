"""The compiler of a traced rank, which makes the job's graphs but no kernels."""

"""Programs that a cluster has and a laptop lacks, such as srun. None of these loads torch."""

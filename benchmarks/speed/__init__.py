"""`make bench`: the job's speed beside what its users would otherwise run."""

"""CPUs: a work-item for each core, which loops over wide vectors."""

"""The CPU target: work-groups of one work-item, each a task for a core that loops over wide vectors."""

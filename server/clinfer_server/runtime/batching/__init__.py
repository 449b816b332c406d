"""Dynamic batching: which waiting requests share a run, and how they are joined. It never waits for more."""

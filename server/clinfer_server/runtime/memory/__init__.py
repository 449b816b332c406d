"""Memory that callers share with the runtime."""

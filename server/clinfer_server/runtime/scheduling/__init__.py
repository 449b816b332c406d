"""Which request runs next, and how many may wait."""

"""The clinfer server, and its runtime for use in process."""

"""The clinfer client."""

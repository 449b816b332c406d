"""Counters for the metrics, and timed runs for profiles."""

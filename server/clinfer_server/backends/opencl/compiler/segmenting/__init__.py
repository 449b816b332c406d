"""Splitting a graph into segments, where the host has to read a count or a condition from the device."""

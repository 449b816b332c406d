"""Autotuning: timing the variants of each kernel, and saving the quickest."""

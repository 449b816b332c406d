"""Autotuning: timing tile families and the variants of each kernel, and saving the quickest."""

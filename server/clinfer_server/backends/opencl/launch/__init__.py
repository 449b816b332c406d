"""Enqueueing a template's kernels."""

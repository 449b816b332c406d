"""Passes over the IR, which decide what each kernel computes."""

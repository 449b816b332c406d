"""The lab: other vendors' OpenCL drivers and compilers, on an x86-64 machine that has none of their GPUs.

They are unpacked in a folder of their own, and need no root. docs/contributing.md says how to use them.
"""

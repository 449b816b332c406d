"""The stubs that proto/generate.py makes from proto/clinfer/v1."""

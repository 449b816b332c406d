"""The models and settings under the paths that the operator gave."""

"""The models and settings under the paths that the administrator gave."""

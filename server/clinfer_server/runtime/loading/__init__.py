"""From a model file to a network that is validated, compiled and warm."""

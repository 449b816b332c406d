"""The intermediate representation (IR): tensors defined by expressions over integer indices."""

"""What operators are lowered to: tensors defined by expressions over integer indices."""

"""Text and images as inputs: what a model's folder or settings say of them, and how they become tensors."""

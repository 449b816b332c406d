"""Running a part in segments: the host reads counts and conditions between them, and tensors stay put."""

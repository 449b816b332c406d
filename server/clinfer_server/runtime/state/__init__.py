"""What outlives a request: device tensors, sequences and their caches, and the sessions that own them."""

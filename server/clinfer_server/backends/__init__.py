"""What runs nodes. Each backend implements `protocol.Backend`."""

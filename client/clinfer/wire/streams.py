"""How a stream of workloads is named, so that CancelStreams can find it."""

KEY_METADATA = "clinfer-stream"
MAX_KEY_LENGTH = 64

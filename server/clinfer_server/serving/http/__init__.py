"""HTTP: the Open Inference Protocol, embeddings and reranking, and the listener that /metrics shares."""

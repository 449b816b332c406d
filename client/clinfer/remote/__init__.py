"""Talking to a server: gRPC for control, and the local socket or a gRPC stream for workloads."""

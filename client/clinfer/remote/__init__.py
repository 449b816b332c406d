"""The connection to a server: gRPC for control, and the quickest lane for workloads."""

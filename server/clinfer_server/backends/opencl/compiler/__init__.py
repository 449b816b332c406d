"""From a graph to OpenCL C: lower, fuse, generate, and plan the memory. It never calls the driver."""

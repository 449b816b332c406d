"""The compiler, from a graph to OpenCL C and a memory plan. It never calls the driver."""

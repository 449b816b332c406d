"""The OpenCL driver: devices, their memory and their programs. It knows nothing of graphs."""

"""Front ends: what answers the gRPC and HTTP ports, in the engine's process or in processes of their own.

What a front end's process imports must not import the runtime, ONNX or OpenCL, so that it starts quickly.
"""

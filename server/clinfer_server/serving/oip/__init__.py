"""The Open Inference Protocol (KServe v2) with Triton's extensions, over the same engine.

`tritonclient` registers the same protobuf names, so no process can import both it and `inference_pb2`.
"""

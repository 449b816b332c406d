"""What `clinfer.Graph` stands on: it writes ONNX files, and reads what a model takes and gives."""

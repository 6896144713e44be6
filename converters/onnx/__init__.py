"""Writing and checking ONNX files."""

"""What runs a graph: torch, ONNX Runtime and our own kernels; choosing among them; tiling; the cache."""

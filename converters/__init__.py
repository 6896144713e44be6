"""Weights and networks in and out: caffemodel, safetensors, PyTorch checkpoints and ONNX."""

"""A network as a graph of plain operations, which every back end and the ONNX writer share. It needs no torch."""

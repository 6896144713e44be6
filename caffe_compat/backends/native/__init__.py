"""The back end for x86-64 processors: Winograd convolutions, which neither ONNX Runtime nor torch has for them.

`simd` is a small language for vector code, which LLVM compiles for the processor at hand. `winograd`, `direct`,
`sparse`, `channelwise` and others write their kernels in it, `thread_pool` spreads them over the cores, and `engine`
runs a graph.
"""

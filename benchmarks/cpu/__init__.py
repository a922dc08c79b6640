"""Time the CPU's kernels beside fp32, llama.cpp, ONNX Runtime and torchao."""

"""Private. What runs a model's graphs: PyTorch, CUDA graphs, onnxruntime or TensorRT."""

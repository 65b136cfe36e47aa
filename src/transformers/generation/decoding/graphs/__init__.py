"""Decoding steps as CUDA graphs, for `use_cuda_graph=True`. Internal: nothing here is a public name."""

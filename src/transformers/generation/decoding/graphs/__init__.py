"""
Decoding steps as CUDA graphs, for `use_cuda_graph=True`. Internal: nothing here is a public name.

Start with `session.py`. `docs/replay.md` says what each module does.
"""

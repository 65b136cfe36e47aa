"""Simulated CUDA devices on any CPU: real numbers, and CUDA's rules on which tensors may meet.

Call `install(4)` before importing transformers or accelerate, or run `python -m simulated_gpus 4 script.py`.
"""

from . import faults
from .host_memory import separate_addresses
from .memory import caching_allocator, free_memory
from .runtime import install, is_installed
from .traffic import Traffic, count_traffic


__all__ = [
    "Traffic",
    "caching_allocator",
    "count_traffic",
    "faults",
    "free_memory",
    "install",
    "is_installed",
    "separate_addresses",
]

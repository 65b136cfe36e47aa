import os


# The tests compare a GPU's results with the CPU's, and cuDNN would round float32 to TF32.
os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")

pytest_plugins = ["simulated_gpus.pytest_plugin"]

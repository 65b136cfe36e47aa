pytest_plugins = ["simulated_gpus.pytest_plugin"]

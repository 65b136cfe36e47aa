"""What a model can do, and what it costs. Nothing here runs one."""

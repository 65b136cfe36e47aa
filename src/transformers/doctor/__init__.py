"""`transformers doctor`: tries each fast path on this machine. Internal: nothing here is a public name."""

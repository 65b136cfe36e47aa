"""Models whose weights are spread over several devices. Internal: nothing here is a public name."""

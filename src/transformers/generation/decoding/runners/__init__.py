"""A model with its cache, for the target and the draft alike: how it steps, and how it goes back."""

"""The kinds of draft. Each is a `Proposer`."""

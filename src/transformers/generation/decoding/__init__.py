"""Decoding with a draft, or with replayed steps. `docs/architecture.md` has the path of a call."""

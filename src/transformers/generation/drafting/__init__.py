"""Pickles name `DraftStats` by this package. The rest of drafting is in `generation.decoding`."""

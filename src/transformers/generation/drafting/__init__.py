"""Assisted decoding in which a draft changes speed and nothing else. Internal: nothing here is a public name."""

"""Builds a tiny model of every generating architecture, and compares it under each placement with one device."""

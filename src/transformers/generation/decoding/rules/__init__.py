"""The rules of drafting. They see no model and no cache."""

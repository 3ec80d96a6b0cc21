"""Watching a run: live in a terminal, or afterwards on a page."""

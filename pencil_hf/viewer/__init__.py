"""Watching a run: live in a terminal, or afterwards on a page."""

from .live import LiveView
from .page import Page, view

__all__ = ["LiveView", "Page", "view"]

"""Quicker ways to run the engine's step than a saved model carries. None of them changes a result."""

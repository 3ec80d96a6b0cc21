"""An OpenAI-compatible server, on the embedded engine or on remote ones."""

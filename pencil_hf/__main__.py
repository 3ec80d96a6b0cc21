"""`python -m pencil_hf` is `pencil`, for launchers that want a module."""

from .cli import app

if __name__ == "__main__":
    app(prog_name="pencil")

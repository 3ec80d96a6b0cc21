from pencil_hf.core.generate import generate  # noqa: F401

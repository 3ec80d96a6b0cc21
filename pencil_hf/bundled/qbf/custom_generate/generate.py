from pencil_hf.generation.generate import generate  # noqa: F401

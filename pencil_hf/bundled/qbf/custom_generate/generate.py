from pencil_hf.hf.loading import generate  # noqa: F401

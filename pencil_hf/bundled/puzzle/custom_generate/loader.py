from pencil_hf.hf.loading import PencilModel  # noqa: F401

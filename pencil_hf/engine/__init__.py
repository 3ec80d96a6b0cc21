"""The engine. `engine.py`, `scheduler.py` and `sampler.py` take a request from `add_request` to its last token."""

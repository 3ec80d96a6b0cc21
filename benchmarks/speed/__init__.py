"""The speed benchmark of docs/speed.md. Run it with `python -m benchmarks`."""

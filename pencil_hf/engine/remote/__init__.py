"""The rule from outside, over the public APIs and prefix caches of stock vLLM and llama-server."""

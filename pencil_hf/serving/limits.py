"""What one server takes on. This module is light, so that `pencil serve --help` can show the defaults."""

from dataclasses import dataclass

from ..core.rule import DEFAULT_BUDGET


@dataclass(frozen=True)
class Limits:
    max_tokens: int = DEFAULT_BUDGET  # the budget of a request that names none, and the most that one may name
    max_queue: int = 1024  # choices, running or waiting
    max_body_bytes: int = 2 << 20
    body_seconds: float = 30.0
    drain_seconds: int = 60  # how long running requests may take after SIGTERM

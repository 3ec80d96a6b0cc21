import pytest

from pencil_hf.engine.scheduler import Scheduler
from pencil_hf.runners.cpu.runner import CpuRunner
from pencil_hf.runners.padded import PaddedRunner


@pytest.fixture(params=["compiled", "packed", "padded"])
def runner(request, monkeypatch):
    """Runs a float32 test on the compiled program, on packed rows through `forward`, and on padded batches."""
    if request.param == "packed":
        monkeypatch.setattr(CpuRunner, "_program", lambda self: None)
    if request.param == "padded":
        monkeypatch.setattr("pencil_hf.engine.engine.make_runner", PaddedRunner)
    return request.param


@pytest.fixture
def passes(monkeypatch):
    """For each forward pass: its runner, and the unread and the drafted tokens of each sequence."""
    log = []

    def logged(self, schedule=Scheduler.schedule):
        chunks = schedule(self)
        drafted = [len(chunk.draft) for chunk in chunks]
        log.append((self.runner, [len(chunk.tokens) - len(chunk.draft) for chunk in chunks], drafted))
        return chunks

    monkeypatch.setattr(Scheduler, "schedule", logged)
    return log

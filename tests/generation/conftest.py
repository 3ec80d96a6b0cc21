import pytest

from pencil_hf.core import engine as core
from pencil_hf.core.scheduler import Scheduler
from pencil_hf.runners.cpu.runner import CpuRunner
from pencil_hf.runners.engine import Engine


@pytest.fixture(params=["compiled", "packed", "plain"])
def runner(request, monkeypatch):
    """Runs a float32 test on the compiled program, on packed rows through `forward`, and as a saved model does."""
    if request.param == "packed":
        monkeypatch.setattr(CpuRunner, "_program", lambda self: None)
    if request.param == "plain":
        monkeypatch.setattr(Engine, "make_runner", core.Engine.make_runner)
        monkeypatch.setattr(Engine, "scheduler_class", Scheduler)
        monkeypatch.setattr(Engine, "make_proposer", core.Engine.make_proposer)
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

import pytest

from pencil_hf.core import generate as entry
from pencil_hf.core.flat import FlatPasses
from pencil_hf.core.padded import PaddedPasses


@pytest.fixture(params=["flat", "padded"])
def layout(request, monkeypatch):
    """Runs a test on the CPU's fast path, and on the one for GPUs and other models."""
    if request.param == "padded":
        monkeypatch.setattr(entry, "runs_flat", lambda model: False)
    return request.param


@pytest.fixture
def passes(monkeypatch):
    """For each forward pass: who made it, and the unread and the drafted tokens of each row."""
    log = []
    for cls in (FlatPasses, PaddedPasses):

        def logged(self, rows, drafts, call=cls.__call__):
            log.append((self, [len(row.context) - row.cached for row in rows], [len(draft) for draft in drafts]))
            return call(self, rows, drafts)

        monkeypatch.setattr(cls, "__call__", logged)
    return log

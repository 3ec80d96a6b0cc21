import os
from pathlib import Path

import pytest
import torch

# The models here are tiny: more threads only fight with the other test workers.
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def corpus():
    """The folder of real input files and the paper's test problems."""
    if "PENCIL_CORPUS" not in os.environ:
        pytest.skip("PENCIL_CORPUS is not set")
    return Path(os.environ["PENCIL_CORPUS"])

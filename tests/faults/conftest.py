import tempfile
from pathlib import Path

import pytest

from cowfs_store import reserve


@pytest.fixture
def quick_folder(monkeypatch):
    """For tests that make hundreds of stores: in memory, and with a token reserve."""
    monkeypatch.setattr(reserve, "SIZE", 4096)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as path:
        yield Path(path).resolve()

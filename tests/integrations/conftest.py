import pytest

import narrowcast as nc
from narrowcast.integrations import registering


@pytest.fixture
def registered(monkeypatch):
    """nc.register(), for one test: others compare with what transformers does alone."""
    monkeypatch.setattr(registering, "is_registered", False)
    nc.register()

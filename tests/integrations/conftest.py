import pytest

import narrowcast as nc
from narrowcast.integrations import config


@pytest.fixture
def registered(monkeypatch):
    """nc.register(), for one test: others compare with what transformers does alone."""
    monkeypatch.setattr(config, "is_registered", False)
    nc.register()

import pytest

from .recording import RecordedGraph


@pytest.fixture(autouse=True)
def graph_for_the_cpu(request, monkeypatch):
    if "device" in request.fixturenames and request.getfixturevalue("device").type == "cpu":
        monkeypatch.setattr("normkern.models.replay.graph.Graph", RecordedGraph)


@pytest.fixture
def little_room(monkeypatch):
    """A cache is then full after a few tokens, and a short call needs several captures."""
    for name, value in {"_LEAST_ROOM": 8, "_MOST_ROOM": 8, "_ALIGNMENT": 8}.items():
        monkeypatch.setattr(f"normkern.models.replay.cache.{name}", value)

import pytest

from tests.comparing.brief import keep_it_brief


@pytest.fixture
def brief(monkeypatch):
    keep_it_brief(monkeypatch)

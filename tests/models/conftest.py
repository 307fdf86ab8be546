import pytest

from eftdist.models import forward


@pytest.fixture
def card_arithmetic(monkeypatch):
    """The fast path does on this CPU what it does on a card: bf16 products, and the card's choice of attention."""
    monkeypatch.setattr(forward, "_on_cpu", lambda x: False)

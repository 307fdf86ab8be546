import io

from rich.console import Console

from eftdist.cli import terminal
from eftdist.cli.view import View, sparkline


def test_sparkline_spans_the_whole_history():
    assert sparkline([4, 4, 3, 2, 1, 1], width=3) == "█▅▁"
    assert (sparkline([]), sparkline([2.0])) == ("", "▁")


def test_the_live_view_shows_the_run(monkeypatch):
    screen = io.StringIO()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(terminal, "out", Console(file=screen, force_terminal=True, width=100))
    record = {"step": 10, "loss": 3.5, "lr": 1e-3, "tokens_per_s": 12_300, "wire_bytes": 1000, "step_seconds": 2}
    with View() as view:
        view.training(100, dense_bytes=14_000)
        view.logged(record | {"memory_bytes": 2e9, "mfu": 0.4})
    for fact in ("step 10 of 100, 3.0 min left", "3.5000", "12.3k tokens/s, 40% MFU", "2 GB", "14× more"):
        assert fact in screen.getvalue()

import json
import shlex

import pytest

from eftdist.cli.main import run


@pytest.fixture
def plan(capsys, monkeypatch, tmp_path):
    """Gives what `--dry-run --json` prints for some flags."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("eftdist.processes.make_output_lossy", lambda: None)

    def plan(flags, expect=0):
        assert (run(shlex.split(f"pretrain --tokenizer t5 --dry-run --json {flags}")) or 0) == expect
        printed = capsys.readouterr()
        return printed.err if expect else json.loads(printed.out)

    return plan

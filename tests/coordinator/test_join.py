"""What a run sends to `eftdist join` is data: it can name no code to run, and no path to read or write."""

import msgspec
import pytest

from eftdist.errors import BadInput
from eftdist.member.join import default_folder, set_up
from eftdist.member.recipe import StageRecipe
from eftdist.reporter import Reporter
from eftdist.rounds.net import protocol as p
from eftdist.rounds.net.visitor import Description
from tests.coordinator.conftest import small_run

SETTINGS = {"model": "llama-9m", "opt": "eftom", "lr": 0.01, "warmup": 1, "precision": "fp32", "exchange": "local"}
IDENTITY = {"batch_size": 4, "seed": 0, "train_rows": {"name": "c4", "content": "100:0"}}


@pytest.fixture
def join(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "invite").write_text("eftdist://secret@127.0.0.1:1")
    (tmp_path / "private").mkdir()
    (tmp_path / "private/diary").write_text("Dear diary")

    def join(files=None, shared=(), **settings):
        recipe = StageRecipe(SETTINGS | {"data": ["c4"]} | settings, IDENTITY, None, [])
        run = small_run(recipe=msgspec.msgpack.encode(recipe), shared_files=list(shared))
        description = Description(run, p.StageName("ours", 1, "first"), 0, 0, files or {"config.json": b"{}"}, {}, None)
        set_up(folder := default_folder(description), None, description, {}, Reporter())
        return folder

    return join


@pytest.mark.parametrize(
    ("sent", "why"),
    [
        ({"opt": "evil.py:run"}, "code is never taken from a run"),
        ({"rest_opt": "/tmp/evil.py:run"}, "looks like a path"),
        ({"model": "private"}, "neither a preset nor a shape"),
        ({"data": ["private/diary"]}, "give --data PATH"),
        ({"data": ["/etc/passwd"]}, "give --data PATH"),
        ({"files": {"../../escape.json": b""}}, "no part of a model's folder"),
        ({"shared": [p.SharedFile(0, "a/../../../b", "0" * 64, 1)]}, "outside its own folder"),
        ({"shared": [p.SharedFile(0, "/etc/b", "0" * 64, 1)]}, "outside its own folder"),
        ({"files": {"tokenization.py": b""}}, "no part of a model's folder"),
    ],
)
def test_code_and_paths_are_refused_and_nothing_is_written(join, tmp_path, sent, why):
    with pytest.raises(BadInput, match=why):
        join(**sent)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["invite", "private"]


def test_settings_that_belong_to_a_machine_are_not_taken_and_a_hub_corpus_comes_by_its_name(join, tmp_path):
    paths = dict.fromkeys(("out", "cache_dir", "offload_dir", "tokenizer", "fork_from"), "private")
    folder = join(data=["HuggingFaceFW/fineweb-edu"], tracker="wandb", **paths)
    assert folder.path == tmp_path / "runs/llama-9m-eftom"
    assert "private" not in folder.config.read_text() and "wandb" not in folder.config.read_text()
    assert folder.stored_settings()["data"] == "HuggingFaceFW/fineweb-edu"

"""Data sets through the real `datasets` and the hub's own client, against a hub on loopback."""

import gzip
import io
import random
import threading
import time
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import HfFileSystem

from benchmarks.data.hub import COMMIT, CUT, StandInHub
from eftdist.data import hub as client
from eftdist.errors import BadInput, Failure, SourceUnavailable
from tests.data.helpers import Heard, corpus_of, first_window, jsonl, request_for, texts, texts_of_steps, windows_of
from tests.harness import free_port

OLD = "0" * 40


def shard(name, rows=300):
    return gzip.compress(jsonl({"text": f"{name} {index:04}", "url": "x"} for index in range(rows)).encode())


def parquet(documents, **options):
    file = io.BytesIO()
    pq.write_table(pa.table({"text": documents, "url": documents}), file, **options)
    return file.getvalue()


C4 = {f"en/c4-train.0000{index}-of-00003.json.gz": shard(f"train{index}") for index in range(3)}
C4 |= {"en/c4-validation.00000-of-00001.json.gz": shard("valid0"), "README.md": b"---\nlicense: odc-by\n---\n"}
SORTED = {f"train-{n:02}.parquet": parquet([f"part{n:02} {index:04}" for index in range(50)]) for n in range(20)}
REPOSITORIES = {
    "allenai/c4": {COMMIT: C4},
    "ann/sorted": {COMMIT: SORTED},
    "ann/notes": {OLD: {"train.jsonl.gz": shard("before")}, COMMIT: {"train.jsonl.gz": shard("latest")}},
}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """It also points this process's clients at the hub, and skips their pauses."""
    with StandInHub(dict(REPOSITORIES)) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        clock = SimpleNamespace(sleep=lambda seconds: None, monotonic=time.monotonic, time=time.time)
        for name, value in {
            "huggingface_hub.utils._http.time": clock,
            "huggingface_hub.constants.ENDPOINT": address,
            "huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE": address
            + "/{repo_id}/resolve/{revision}/{filename}",
            "huggingface_hub.constants.HF_HUB_CACHE": str(tmp_path / "hf"),
            "huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY": True,
            "datasets.config.HF_ENDPOINT": address,
            "datasets.config.HUB_DATASETS_URL": address + "/datasets/{repo_id}/resolve/{revision}/{path}",
            "datasets.config.HF_DATASETS_CACHE": str(tmp_path / "hf"),
            "datasets.config.HF_UPDATE_DOWNLOAD_COUNTS": False,
            "datasets.config.USE_PARQUET_EXPORT": False,
        }.items():
            monkeypatch.setattr(name, value)
        HfFileSystem.clear_instance_cache()
        yield server
        HfFileSystem.clear_instance_cache()


def test_c4_is_read_in_its_own_order_as_far_as_needed_through_a_dropped_download(hub, tmp_path):
    drops = [CUT]
    hub.fault = lambda name, first: drops.pop() if drops and "train.00001" in name else None
    with windows_of(400):
        request = request_for("c4", tmp_path, eval_rows=7)
        found = texts(first_window(request))
    assert 300 < len(found) < 600 and found == [f"train{n // 300} {n % 300:04}" for n in range(len(found))]
    assert texts(corpus_of(request).validation[0][0].rows) == [f"valid0 {index:04}" for index in range(7)]
    assert not drops and "en/c4-train.00002-of-00003.json.gz" not in dict(hub.fetched)


def test_a_run_whose_rows_are_cached_needs_no_hub(hub, tmp_path, monkeypatch):
    before = corpus_of(request_for("ann/notes", tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{free_port()}")
    assert corpus_of(request_for("ann/notes", tmp_path), reporter=(heard := Heard())).position == before.position
    assert "The hub does not answer" in heard.notes[0]
    with pytest.raises(SourceUnavailable, match=r"cannot reach the hub.*--data builtin"):
        corpus_of(request_for("c4", tmp_path))


def test_a_run_on_part_of_a_data_set_takes_rows_from_shards_all_over_it(hub, tmp_path):
    with windows_of(100):
        found = {int(text[4:6]) for text in texts(first_window(request_for("ann/sorted", tmp_path)))}
    assert len(found) == 8 and min(found) < 5 and max(found) >= 15


def test_a_commit_is_kept_to_and_can_be_named(hub, tmp_path):
    def first_word(name, **changes):
        corpus = corpus_of(request_for(name, tmp_path, **changes))
        return texts_of_steps(corpus.stream(), [1])[0][:6], corpus.opened.commits[name]

    hub.revisions["v1"] = OLD
    assert first_word(f"ann/notes@{OLD}") == first_word("ann/notes@v1") == ("before", OLD)
    assert first_word("ann/notes") == ("latest", COMMIT)
    assert first_word("ann/notes", commits={"ann/notes": OLD}) == ("before", OLD)
    for name in ("ann/notes@v2", "nobody/nothing"):
        with pytest.raises(BadInput, match=r"the hub does not offer it \(HTTP 404"):
            first_word(name)


@pytest.mark.parametrize(("fault", "cause"), [(CUT, "cannot reach"), (503, "HTTP 503"), (429, "busy.*hf auth login")])
def test_a_download_that_keeps_failing_is_an_outage_and_never_passes_for_a_damaged_file(hub, tmp_path, fault, cause):
    with windows_of(100):
        corpus = corpus_of(request_for("ann/sorted", tmp_path), 19, 50)
        hub.fault, stream = lambda name, first: fault, corpus.stream()
        with pytest.raises(SourceUnavailable, match=cause):
            texts_of_steps(stream, range(1, 20))
        hub.fault = lambda name, first: None
        assert len(set(texts_of_steps(stream, range(1, 20)))) == 950


def large_data_set():
    """Four files of 40 MB: more than the first windows need, and quick to make."""
    chance = random.Random(0)
    group = [chance.randbytes(2000).hex() for _ in range(100)]
    files = {}
    for number in range(4):
        documents = [f"{number} {index:05} {group[index % 100]}" for index in range(5000)]
        files[f"train-{number}.parquet"] = parquet(
            documents, row_group_size=100, compression=None, use_dictionary=False
        )
    return {COMMIT: files | {"validation-0.parquet": parquet(group[:8])}}


@pytest.mark.slow
def test_a_run_reads_a_little_ahead_outlives_its_source_and_ends_on_the_same_bits(cli):
    """Each step takes a sixteenth of the first window. The commands are new interpreters, since the hub's clients read
    their address when they are imported."""
    line = "pretrain --config micro.yaml --data ann/large --batch-size 128 --steps 50 --resume"
    with StandInHub({"ann/large": large_data_set()}) as hub:
        options = {"module": "tests.new_interpreter", **hub.environment(cli.folder / "hf")}
        hub.fault = lambda name, first: 403 if hub.bytes_sent > 16e6 else None
        run = cli.start(f"{line} --out run --cache-dir cache", **options)
        run.until_output("Waiting for rows: cannot get ann/large/train")
        run.until(lambda: any((cli.folder / "run/checkpoints").glob("step-*[0-9]")))
        assert 10 < len(cli.metrics("run")) < 50
        hub.fault = lambda name, first: None
        run.until(lambda: len(cli.metrics("run")) == 50)
        assert "Done" in run.wait() and hub.bytes_sent < 45e6, "of 160 MB, with 26 MB of text in the run's rows"

        cli.start(f"{line} --out calm --cache-dir other", **options).wait()
    assert cli.weights("run") == cli.weights("calm") and cli.summary("run")["data_wait_seconds"] > 3


def test_a_slow_answer_is_waited_for(monkeypatch):
    monkeypatch.setattr(client, "_SLOW_SECONDS", 0)
    told = threading.Event()
    reporter = SimpleNamespace(note=lambda text: told.set())
    assert client.ask("a data set", lambda: told.wait(30), reporter) is True


def test_an_unusable_home_is_not_blamed_on_the_network(tmp_path):
    (tmp_path / "home").touch()
    with pytest.raises(Failure, match=r"cannot ask the hub.*HF_HOME"):
        client.ask("a tokenizer", (tmp_path / "home/token").read_text)

import gc

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.harness import REPOSITORY, Cli

settings.register_profile(
    "quick", max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
torch.set_num_threads(1)

TINY = """\
model: {hidden_size: 32, intermediate_size: 72, num_attention_heads: 2, num_hidden_layers: 2}
data: builtin
tokenizer: bytes
pack: false
txt_documents: line
seq_len: 48
steps: 20
batch_size: 8
lr: 0.01
eval_rows: 10
log_every: 1
eval_every: 0
"""
# For tests of what happens around the steps, where the model need not learn.
MICRO = """\
model: {hidden_size: 32, intermediate_size: 72, num_attention_heads: 2, num_hidden_layers: 1}
data: builtin
tokenizer: bytes
pack: false
txt_documents: line
seq_len: 16
steps: 20
batch_size: 4
lr: 0.01
eval_rows: 4
log_every: 1
eval_every: 0
"""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("slowest") or item.path.is_relative_to(REPOSITORY / "tests" / "benchmarks"):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # the collector would otherwise walk all that the tests have imported, again and again


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def short_text():
    from eftdist.data.sources import builtin_documents

    documents = builtin_documents()[:100]
    return "\n".join(" ".join(text.split())[: 5 + index * 7 % 60] for index, text in enumerate(documents))


@pytest.fixture
def cli(tmp_path, tmp_path_factory, short_text):
    """The command line, in a folder that holds tiny.yaml, micro.yaml and short.txt (rows of unequal length)."""
    (tmp_path / "tiny.yaml").write_text(TINY)
    (tmp_path / "micro.yaml").write_text(MICRO)
    (tmp_path / "short.txt").write_text(short_text, encoding="utf-8")
    runner = Cli(tmp_path, tmp_path_factory.getbasetemp() / "cache")
    yield runner
    runner.close()

"""A machine whose compiler is missing, or fails."""

import sysconfig

import pytest
import torch

from eftdist.optim import fusion
from tests.harness import needs_compiler


def test_a_gpu_names_the_packages_that_compiling_lacks(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    (tmp_path / "triton.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sysconfig, "get_path", lambda name: tmp_path)
    monkeypatch.setenv("CC", "no-such-compiler")
    headers = f"python{sysconfig.get_python_version()}-dev"
    assert f"apt install {headers} build-essential`" in fusion.why_cannot_compile(torch.device("cuda"))
    (tmp_path / "Python.h").touch()
    assert "apt install build-essential`" in fusion.why_cannot_compile(torch.device("cuda"))
    monkeypatch.setenv("CC", "sh")
    assert fusion.why_cannot_compile(torch.device("cuda")) is None


def test_a_dry_run_warns_of_a_missing_compiler_only_where_it_matters(cli):
    line = "pretrain --config tiny.yaml --dry-run"
    output = cli(f"{line} --compile", CXX="no-such-compiler")
    assert "not compiled" in output and "build-essential" in output
    for flags in ("", "--compile --gpu rtx4090"):
        assert "build-essential" not in cli(f"{line} {flags}", CXX="no-such-compiler")


@pytest.mark.parametrize("failing", ["fw_compiler", "bw_compiler"])
def test_a_function_that_the_compiler_fails_on_runs_eagerly_with_one_warning(monkeypatch, failing):
    from torch._dynamo.backends.common import aot_autograd

    def fail(graph, inputs):
        raise RuntimeError("ptxas crashed")

    def works(graph, inputs):
        return graph

    backend = aot_autograd(**{"fw_compiler": works, "bw_compiler": works} | {failing: fail})
    real_compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **options: real_compile(function, backend=backend))
    square, x = fusion.own_compilation(lambda x: (x * x).sum()), torch.arange(3.0, requires_grad=True)
    with pytest.warns(fusion.CompileWarning, match="ptxas crashed") as warned:
        for _ in range(2):
            square(x).backward()
    assert [each.category for each in warned].count(fusion.CompileWarning) == 1
    assert x.grad.tolist() == [0, 4, 8]


def test_cpus_of_two_vector_widths_never_share_a_kernel_from_the_cache(monkeypatch):
    def note_the_tag(graph, inputs):
        tags.append(torch.compiler.config.cache_key_tag)
        return graph

    tags, real_compile = [], torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **options: real_compile(function, backend=note_the_tag))
    for capability in ("AVX2", "AVX512"):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda capability=capability: capability)
        fusion.own_compilation(lambda x: x + 1)(torch.ones(3))
    assert (tags, torch.compiler.config.cache_key_tag) == (["AVX2", "AVX512"], "")


def break_the_compiler():
    def fail(graph, inputs):
        raise RuntimeError("ptxas crashed")

    real_compile = torch.compile
    torch.compile = lambda function, **options: real_compile(function, backend=fail)


@pytest.mark.slow
@needs_compiler
def test_a_run_whose_compiler_fails_warns_and_gives_the_eager_losses(cli):
    cli.shared("pretrain --config micro.yaml", "eager")
    output = cli("pretrain --config micro.yaml --compile --out run", before=break_the_compiler)
    assert "torch.compile failed on _block" in output and "CompileWarning" not in output
    assert cli.losses("run") == cli.losses("eager")

"""Loaded by the server that the tests' processes are forked from.

The tests start about a thousand processes. Whatever would come out the same in each is done here, once.
"""

import functools
import gc
import importlib
import importlib.metadata
from importlib import resources

# The product imports these late, so that `--help` is quick.
MODULES = [
    "eftdist.member.pretrain",
    "eftdist.member.application",
    "eftdist.member.stages",
    "eftdist.member.change",
    "eftdist.member.fetch",
    "eftdist.coordinator.command",
    "eftdist.tools.inference",
    "encodings.idna",
    "multiprocessing.popen_fork",
    "numpy.ctypeslib",
    "numpy.ma",
    "torch._dynamo",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "tests.harness",
]


def build_the_command_line():
    """Typer builds a validator for each flag whenever it is called."""
    import typer.main

    from eftdist.cli.main import app

    typer.main.get_command = functools.cache(typer.main.get_command)
    for name, command in typer.main.get_command(app).commands.items():
        command.make_context(name, [], resilient_parsing=True)


def fill_caches():
    from eftdist.config_files import shipped
    from eftdist.data.sources import builtin_documents
    from eftdist.launcher import hardware
    from eftdist.models.spec import model_spec

    for path in (resources.files("eftdist") / "configs").iterdir():
        if path.name.endswith(".yaml"):
            shipped(path.name)
    importlib.metadata.version = functools.cache(importlib.metadata.version)
    for name in ("torch", "transformers", "accelerate"):
        importlib.metadata.version(name)
    hardware.core_flops()
    builtin_documents()
    model_spec("llama-9m", 384, 48)  # transformers sets much up for the first model that it builds


gc.disable()  # imports make many objects and little garbage
for module in MODULES:
    importlib.import_module(module)
build_the_command_line()
fill_caches()
gc.freeze()  # a forked process that collected these objects would copy all their pages
gc.enable()

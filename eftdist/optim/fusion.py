"""What a device does fast: bf16 products, and a function of flat tensors as one fused kernel."""

import functools
import importlib.util
import os
import shutil
import sys
import sysconfig
import types
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch.utils.dlpack import to_dlpack

from eftdist.errors import gist

Function = TypeVar("Function", bound=Callable[..., Any])


_CPU_FLAGS = set(Path("/proc/cpuinfo").read_text().split()) if sys.platform == "linux" else set()
# ATEN_CPU_CAPABILITY=avx2 turns it off, along with torch's other AVX-512 kernels.
CPU_HAS_BF16 = bool(_CPU_FLAGS & {"amx_bf16", "avx512_bf16"}) and torch.backends.cpu.get_cpu_capability() == "AVX512"


def has_bf16(device: torch.device) -> bool:
    """Whether the device multiplies bf16 matrices in hardware. Where torch emulates that, it is up to 60 times slower
    than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and CPU_HAS_BF16


class CompileWarning(RuntimeWarning):
    """torch.compile has failed on a function, which runs eagerly from then on."""


def why_cannot_compile(device: torch.device) -> str | None:
    """Says what torch.compile lacks for this device, and how to get it. Returns None if nothing is missing."""
    if device.type not in ("cpu", "cuda"):
        return f"eftdist does not compile for {device.type} devices"
    compiler = os.environ.get("CXX", "g++")
    if device.type == "cuda":
        if torch.cuda.get_device_capability(device) < (7, 0):
            return "Triton does not support GPUs older than compute capability 7.0"
        if not importlib.util.find_spec("triton"):
            return "Triton is missing. A CUDA build of torch installs it"
        compiler = os.environ.get("CC", "gcc")
    packages = {}  # by what is missing
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        packages["Python's headers"] = f"python{sysconfig.get_python_version()}-dev"
    if not shutil.which(compiler):
        packages[compiler] = "build-essential"
    if not packages:
        return None
    install = f"sudo apt install {' '.join(packages.values())}"
    return f"torch.compile needs {' and '.join(packages)}. On Ubuntu or Debian, run `{install}`"


@functools.cache
def can_compile(device: torch.device) -> bool:
    return why_cannot_compile(device) is None


def _any_length(argument: Any) -> Any:
    if type(argument) is list:
        return [_any_length(item) for item in argument]
    if isinstance(argument, tuple) and hasattr(argument, "_make"):  # a named tuple
        return argument._make(map(_any_length, argument))
    if isinstance(argument, torch.Tensor) and argument.ndim:
        # The same memory, but no longer a view: the compiler would specialize on a view's base and offset.
        argument = torch.from_dlpack(to_dlpack(argument.detach()))
        torch._dynamo.maybe_mark_dynamic(argument, 0)
    return argument


def own_compilation(function: Function, mode: str | None = None) -> Function:
    """Compiles a copy of the function's code, since torch gives up after a few compilations of one code object.
    If the compiler fails, the function runs eagerly from then on, with a `CompileWarning`."""
    from torch._dynamo.exc import TorchDynamoException  # late, since importing the compiler takes seconds
    from torch._functorch import config

    own = types.FunctionType(function.__code__.replace(), function.__globals__, argdefs=function.__defaults__)
    # Otherwise the backward pass would be compiled later, where its failure could not be caught.
    with_backward = config.patch(force_non_lazy_backward_lowering=True)
    # torch's cache on disk ignores a CPU's vector width, and a kernel that was made for another width corrupts memory.
    tag = torch.compiler.config.cache_key_tag + torch.backends.cpu.get_cpu_capability()
    for_this_cpu = torch.compiler.config.patch(cache_key_tag=tag)  # type: ignore[attr-defined]
    compiled = for_this_cpu(with_backward(torch.compile(own, dynamic=False, mode=mode)))
    has_failed = False

    def call(*arguments: Any) -> Any:
        nonlocal has_failed
        if not has_failed:
            try:
                return compiled(*arguments)
            except TorchDynamoException as error:
                if "out of memory" in str(error):  # the eager function would need more
                    raise
                has_failed = True
                message = f"torch.compile failed on {function.__name__}, which will run uncompiled: {gist(error)}"
                warnings.warn(message, CompileWarning, stacklevel=2)
        return function(*arguments)

    return cast(Function, call)


@functools.cache
def fused(function: Function, variant: object = None) -> Function:
    """Compiles `function` for any size of its tensors' first dimension, once for each `variant` (an update rule)."""
    compiled = own_compilation(function)
    return cast(Function, lambda *arguments: compiled(*map(_any_length, arguments)))

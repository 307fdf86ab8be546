"""Inductor's CUDA code for a function, with no card: generated from fake tensors, compiled by Triton for real
architectures, and run by Triton's interpreter on host tensors.

It leans on the insides of the pinned torch and Triton, and patches them for the rest of the process.
"""

import ast
import contextlib
import ctypes
import hashlib
import importlib.util
import re
import subprocess
import textwrap
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

ARCHITECTURES = (75, 86, 90)  # an RTX 2000 card or a T4, an RTX 3000 card, and an H100
FIRST_WITH_BF16 = 80
TYPICAL_BLOCKS = 4099  # the first dimension, as the compiler first sees it

# A build without CUDA refuses even a fake tensor on a card, until that device has a guard.
_GUARD = """
#include <c10/core/impl/DeviceGuardImplInterface.h>
using namespace c10;
static impl::DeviceGuardImplRegistrar cuda(DeviceType::CUDA, new impl::NoOpDeviceGuardImpl<DeviceType::CUDA>());
"""
_PROPERTIES = SimpleNamespace(
    name="H100", major=9, minor=0, gcnArchName="", total_memory=80 << 30, L2_cache_size=50 << 20, warp_size=32,
    multi_processor_count=132, regs_per_multiprocessor=1 << 16, shared_memory_per_block=48 << 10,
    max_threads_per_multi_processor=2048, max_threads_per_block=1024,
)  # fmt: skip
_IMPORTS = """
import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_helpers import libdevice, math as tl_math
"""


class _Generated(BaseException):
    """Carries the code out past Inductor's handlers, before it would be loaded."""


def install(folder: Path) -> None:
    home, library = Path(torch.__file__).parent, folder / "guard.so"
    command = ["g++", "-xc++", "-std=c++20", "-shared", "-fPIC", "-", "-o", library, f"-I{home / 'include'}"]
    subprocess.run([*command, f"-L{home / 'lib'}", "-lc10"], input=_GUARD, text=True, check=True)
    ctypes.CDLL(library)

    from torch.utils import _triton

    _triton.has_triton = lambda: True
    _triton.triton_backend = lambda: triton.compiler.make_backend(GPUTarget("cuda", 90, 32))
    _triton.triton_hash_with_backend = lambda: "fake"

    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor import config, graph, scheduler

    answers = {"_lazy_init": None, "current_device": 0, "is_bf16_supported": True, "get_compute_capability": 90}
    answers |= {"get_device_properties": _PROPERTIES, "get_device_capability": (9, 0)}
    for owner in (torch.cuda, CudaInterface, CudaInterface.Worker):
        for name, answer in answers.items():
            setattr(owner, name, lambda *_, answer=answer, **__: answer)
    scheduler.has_triton = _triton.has_triton
    config.force_disable_caches, config.compile_threads = True, 1
    config.joint_graph_constant_folding = False  # it would compute on the card
    config.shape_padding = False  # it would time products there

    def stop(lowering):
        raise _Generated(lowering.codegen()[0].value)

    graph.GraphLowering.compile_to_module = stop


def generate(function, tensors, any_length=True) -> str:
    """With `any_length`, for any size of the first dimension, as `fused` compiles it."""
    from torch._inductor.compile_fx import compile_fx

    mode, fakes = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True), []
    for x in tensors:
        sizes = [DimDynamic.STATIC if dim or not any_length else DimDynamic.DYNAMIC for dim in range(x.ndim)]
        shape = (TYPICAL_BLOCKS, *x.shape[1:]) if x.ndim and any_length else x.shape
        meta = torch.empty(shape, dtype=x.dtype, device="meta")
        fakes.append(mode.from_tensor(meta, symbolic_context=StatelessSymbolicContext(dynamic_sizes=sizes)))
        fakes[-1].fake_device = torch.device("cuda", 0)
    with torch.no_grad():
        # As under Dynamo, so that a function takes the branch that is meant for compiling.
        with mode, enable_python_dispatcher(), mock.patch("torch.compiler.is_compiling", lambda: True):
            traced = make_fx(function)(*fakes)
        try:
            with torch._guards.tracing(torch._guards.TracingContext(mode)):
                compile_fx(traced, fakes)
        except _Generated as generated:
            return generated.args[0]
    raise AssertionError("Inductor generated nothing")


@dataclass
class Kernel:
    name: str
    source: str

    def _metadata(self, key):
        return ast.literal_eval(re.search(rf"'{key}': (\{{.*?\}})", self.source)[1])

    @property
    def block_sizes(self):
        sizes = {"XBLOCK": 256 if self.name.startswith("triton_poi") else 4, "YBLOCK": 4, "R0_BLOCK": 64}
        return {name: sizes[name] for name in self._metadata("signature") if name.endswith("BLOCK")}

    def _load(self, folder):
        text = _IMPORTS + self.source[self.source.index("@triton.jit") :]
        path = folder / f"kernel_{hashlib.sha256(text.encode()).hexdigest()[:16]}.py"
        path.write_text(text)  # Triton reads a kernel's source from its file
        spec = importlib.util.spec_from_file_location(path.stem, path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return getattr(module, self.name)

    def cubin(self, folder, architecture) -> bytes:
        constants = self._metadata("constants") | self.block_sizes
        source = triton.compiler.ASTSource(self._load(folder), self._metadata("signature"), constants)
        return triton.compile(source, target=GPUTarget("cuda", architecture, 32)).asm["cubin"]

    def interpreted(self, folder):
        function, blocks = self._load(folder), self.block_sizes
        function.fn.__globals__.update(libdevice=_LIBDEVICE, tl_math=tl)

        def run(*arguments, stream=None):
            sizes = dict(zip(self._metadata("signature"), arguments, strict=False))
            grid = [triton.cdiv(sizes.get(f"{axis}numel", 1), blocks.get(f"{axis.upper()}BLOCK", 1)) for axis in "xy"]
            function[tuple(grid)](*arguments, **blocks)

        return SimpleNamespace(run=run)


def kernels_in(code):
    return [Kernel(*found) for found in re.findall(r"async_compile\.triton\('(\w+)', '''(.*?)'''", code, re.S)]


def _with_numpy(function):
    def apply(*tensors):
        values = function(*(x.handle.data for x in tensors))
        dtype = tl.int1 if values.dtype == bool else tensors[0].dtype
        shape = list(values.shape)
        return tl.tensor(interpreter.TensorHandle(values, dtype), tl.block_type(dtype, shape))

    return apply


# The interpreter has none of CUDA's own mathematics.
_NAMES = ("exp", "log", "sqrt", "pow", "hypot", "isnan", "isinf", "copysign")
_LIBDEVICE = SimpleNamespace(**{name: _with_numpy(getattr(np, name)) for name in _NAMES})
_LIBDEVICE.rsqrt = _with_numpy(lambda x: 1 / np.sqrt(x))


def interpret(code, folder, tensors):
    """Runs Inductor's wrapper. The process must have begun with TRITON_INTERPRET=1."""
    from torch._inductor.runtime import triton_helpers

    triton_helpers.libdevice = _LIBDEVICE
    wrapper = textwrap.dedent(re.search(r" +def call\(self, args\):.*?\n +return .*?\n", code, re.S)[0])
    wrapper = wrapper.replace("torch.cuda._DeviceGuard", "on_card").replace("torch.cuda.set_device", "on_card")
    names = {kernel.name: kernel.interpreted(folder) for kernel in kernels_in(code)} | {
        "torch": torch,
        "extern_kernels": torch,  # for the products that cuBLAS would compute
        "on_card": contextlib.nullcontext,
        "get_raw_stream": lambda card: None,
        "copy_if_misaligned": lambda x: x,
        "empty_strided_cuda": lambda sizes, strides, dtype: torch.empty_strided(sizes, strides, dtype=dtype),
        "assert_size_stride": torch._C._dynamo.guards.assert_size_stride,
        "reinterpret_tensor": torch._C._dynamo.guards._reinterpret_tensor,
    }
    exec(wrapper, names)
    return names["call"](None, list(tensors))

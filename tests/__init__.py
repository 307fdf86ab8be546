"""Settings that torch reads when it is imported."""

import os

# Otherwise each process that compiles starts more interpreters, which import torch: one to try each of the CPU's
# instruction sets, and one for a pool of workers.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

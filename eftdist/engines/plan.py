"""What a run will cost one rank, worked out from its settings: memory, bytes on the wire, and the micro-batch."""

import math
from dataclasses import dataclass

from eftdist.cluster.hardware import Machine
from eftdist.comm.codec import BLOCK, MESSAGE_BYTES
from eftdist.config.rule_files import load_rule
from eftdist.config.settings import Settings
from eftdist.exchange.dense import BUCKETS_IN_FLIGHT
from eftdist.exchange.flat import blocks_in, bucket_blocks
from eftdist.models.forward import HEAD_CHUNK
from eftdist.models.shapes import flops_per_token, parameters, shape_of

PACKED_BYTES = MESSAGE_BYTES / BLOCK  # an element
# Past this many micro-batches, rounding in a bf16 gradient buffer outgrows that of the bf16 passes themselves.
BF16_ACCUMULATION_LIMIT = 16
_RUNTIME_BYTES = {"cpu": 0.55e9, "cuda": 0.1e9}  # the interpreter and libraries; cuBLAS's workspaces
_USABLE = 0.8  # of the memory: the rest is for fragmentation and the CUDA context
_CPU_PASS_TOKENS = 2048  # longer passes fall out of a CPU's caches, and gain nothing
# A few minutes' work for a rank, which is what compiling needs to pay for itself.
_COMPILE_FROM_FLOPS = {"cpu": 3e13, "cuda": 1e16}


@dataclass(frozen=True)
class Plan:
    settings: Settings
    machine: Machine
    vocabulary: int
    ranks: int
    local_ranks: int

    @property
    def device_type(self) -> str:
        return "cuda" if self.machine.gpus else "cpu"

    @property
    def parameters(self) -> int:
        return parameters(shape_of(self.settings.model), self.vocabulary)

    @property
    def flops_per_token(self) -> int:
        return flops_per_token(shape_of(self.settings.model), self.vocabulary, self.settings.seq_len)

    @property
    def tokens(self) -> int:
        """With padding."""
        return self.settings.steps * self.settings.batch_size * self.settings.seq_len

    @property
    def rows(self) -> int:
        """The most that any rank gets in a step."""
        return math.ceil(self.settings.batch_size / self.ranks)

    @property
    def repays_compiling(self) -> bool:
        return self.flops_per_token * self.tokens / self.ranks >= _COMPILE_FROM_FLOPS[self.device_type]

    @property
    def weight_bytes(self) -> int:
        return 4 if self.settings.precision == "fp32" else 2

    def grad_bytes(self, micro_batch: int) -> int:
        many = math.ceil(self.rows / micro_batch) > BF16_ACCUMULATION_LIMIT
        return 4 if many and self.settings.precision == "bf16" else self.weight_bytes

    @property
    def memory_budget(self) -> float:
        return _USABLE * self.machine.memory / math.ceil(self.local_ranks / max(self.machine.gpus, 1))

    def micro_batch(self) -> int:
        """The user's, or else even passes of as many rows as fit."""
        if self.settings.micro_batch_size:
            return min(self.settings.micro_batch_size, self.rows)
        most = self.rows if self.machine.gpus else min(self.rows, max(1, _CPU_PASS_TOKENS // self.settings.seq_len))
        while most > 1 and sum(self.memory(most).values()) > self.memory_budget:
            most = most * 7 // 8
        return math.ceil(self.rows / math.ceil(self.rows / most))

    def wire_bytes(self, exchange: str, micro_batch: int) -> int:
        """Sent by a rank in a step, up and down, where all ranks are peers."""
        both_ways = self.grad_bytes(micro_batch) + self.weight_bytes if exchange == "dense" else 2 * PACKED_BYTES
        both_ways += self.weight_bytes if self.settings.zero_stage == 3 else 0  # it gathers for backward too
        return round(self.parameters * both_ways * (self.ranks - 1) / self.ranks)

    def state_bytes(self) -> float:
        """Master weights and the rule's state, on one rank."""
        s = self.settings
        width, tensors = 2 if s.precision == "bf16-pure" else 4, len(load_rule(s.opt).state)
        if s.exchange == "vote":
            return self.parameters * width * tensors
        master = s.exchange == "onebit" or s.precision == "bf16" or s.engine == "deepspeed"
        return self.parameters * width * (tensors + master) / self.ranks

    def checkpoint_bytes(self, micro_batch: int) -> float:
        """Written by one node."""
        residual = self.parameters * self.grad_bytes(micro_batch) if self.settings.exchange == "onebit" else 0
        return self.parameters * self.weight_bytes + self.local_ranks * (self.state_bytes() + residual)

    def memory(self, micro_batch: int) -> dict[str, float]:
        """A rank's peak, by what it is for."""
        s, stage = self.settings, self.settings.zero_stage or 0
        grad_bytes = self.grad_bytes(micro_batch)
        bucket = min(self.parameters, BLOCK * bucket_blocks(blocks_in(self.parameters), self.device_type))
        landing = BUCKETS_IN_FLIGHT * bucket * grad_bytes * (self.ranks > 1)
        return {
            "weights": self.parameters * self.weight_bytes / (self.ranks if stage == 3 else 1),
            "gradients": self.parameters * grad_bytes / (self.ranks if stage >= 2 else 1),
            "optimizer": self.state_bytes(),
            "exchange": landing if s.exchange == "dense" else 2 * PACKED_BYTES * self.parameters,
            "activations": self._activations(micro_batch),
            "runtime": _RUNTIME_BYTES[self.device_type],
        }

    def _activations(self, micro_batch: int) -> float:
        s, shape = self.settings, shape_of(self.settings.model)
        hidden, layers, tokens = shape["hidden_size"], shape["num_hidden_layers"], micro_batch * s.seq_len
        width = self.weight_bytes if self.machine.gpus else 4  # a CPU multiplies in float32 whatever the weights are
        # What a block keeps for backward, a token. Compiled blocks recompute their element-wise steps.
        kept = (8 * hidden + 3 * shape["intermediate_size"]) * width
        kept += 0 if s.compile else 4 * hidden * 4 + shape["intermediate_size"] * width
        blocks = layers * hidden * width + 2 * kept if s.activation_checkpointing else layers * kept
        if s.engine == "deepspeed":  # transformers' own forward pass, which holds all the logits
            return tokens * (blocks + self.vocabulary * 12)
        logits = min(tokens, HEAD_CHUNK[self.device_type]) * self.vocabulary * (width if s.compile else width + 8)
        return tokens * blocks + logits + self.vocabulary * hidden * width  # and the head's gradient, until it is added

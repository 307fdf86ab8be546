"""The ranks of a run, and the control messages between their hosts. None of these waits for a GPU."""

import json
import os
import socket
from collections.abc import Callable
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from eftdist.launcher.addresses import choose_interface
from eftdist.launcher.hardware import Machine
from eftdist.launcher.placement import Placement
from eftdist.launcher.rendezvous import Rendezvous

# For a rank that is alive but stuck. One that is dead or frozen is noticed sooner, by the watchdog.
STUCK_AFTER = timedelta(minutes=30)


class StoreGather:
    """An all-gather of JSON values through the store, for one thread."""

    def __init__(self, rendezvous: Rendezvous, topic: str) -> None:
        self._store, self._rank, self._size, self._topic = (
            rendezvous.store.clone(),
            rendezvous.rank,
            rendezvous.size,
            topic,
        )
        self._store.set_timeout(STUCK_AFTER)
        self._rounds = count()

    def gather(self, value: Any) -> list[Any]:
        round_name = f"{self._topic}/{next(self._rounds)}"
        self._store.set(f"{round_name}/{self._rank}", json.dumps(value))
        return [json.loads(each) for each in self._store.multi_get([f"{round_name}/{r}" for r in range(self._size)])]


class World:
    def __init__(self, rendezvous: Rendezvous, placement: Placement, local_rank: int, machine: Machine) -> None:
        self._rendezvous, self.rank, self.size = rendezvous, rendezvous.rank, rendezvous.size
        self.local_rank, self.local_ranks = local_rank, placement.local_ranks
        self.gather = self.store_gather("main").gather
        # Nodes may be one machine, and machines cloned from one image may have one name.
        kernel = Path("/proc/sys/kernel/random/boot_id").read_text()
        own = {
            "host": socket.gethostname(),
            "first": rendezvous.rank - local_rank,
            "gpu": kernel + machine.uuids[local_rank % machine.gpus] if machine.uuids else None,
            "cores": [kernel, sorted(os.sched_getaffinity(0))],
            "pid": os.getpid(),
            "pid_namespace": [kernel, Path("/proc/self/ns/pid").stat().st_ino],
        }
        self._members = self.gather(own)
        self.sharing_cores = sum(member["cores"] == own["cores"] for member in self._members)
        self.leaders = sorted({member["first"] for member in self._members})  # each node's first rank
        self.nodes = len(self.leaders)
        gpus = [member["gpu"] for member in self._members if member["gpu"]]
        self.shares_gpus = len(set(gpus)) < len(gpus)
        self.backend = "nccl" if len(set(gpus)) == self.size else "gloo"  # NCCL needs a GPU for each rank
        self._hosts: Any = None

    def store_gather(self, topic: str) -> StoreGather:
        return StoreGather(self._rendezvous, topic)

    def name(self, rank: int) -> str:
        return f"rank {rank} on node {self.node_of(rank)}, {self._members[rank]['host']}"

    def node_of(self, rank: int) -> int:
        return self.leaders.index(self._members[rank]["first"])

    def local_pids(self) -> dict[int, int]:
        """Returns the process id of each of this node's ranks, as far as this one can see them."""
        own = self._members[self.rank]
        return {
            rank: member["pid"]
            for rank, member in enumerate(self._members)
            if (member["first"], member["pid_namespace"]) == (own["first"], own["pid_namespace"])
        }

    @property
    def ranks_per_node(self) -> int:
        """The ranks that sum their gradients within a node first. It is 1 unless there are several equal nodes."""
        each = self.size // self.nodes
        return each if self.nodes > 1 and self.leaders == list(range(0, self.size, each)) else 1

    def connect(self, gpus: int) -> None:
        """Starts torch.distributed: NCCL where every rank has a GPU to itself, and else gloo."""
        choose_interface(self._rendezvous.master_ip)
        ranks = {"RANK": self.rank, "WORLD_SIZE": self.size, "LOCAL_RANK": self.local_rank}
        os.environ.update({name: str(value) for name, value in ranks.items()}, LOCAL_WORLD_SIZE=str(self.local_ranks))
        os.environ.setdefault("MASTER_ADDR", self._rendezvous.master_ip)  # Accelerate and DeepSpeed look for these
        os.environ.setdefault("MASTER_PORT", "0")
        if gpus:
            torch.cuda.set_device(self.local_rank % gpus)
        store = dist.PrefixStore("group", self._rendezvous.store)
        dist.init_process_group(self.backend, store=store, rank=self.rank, world_size=self.size, timeout=STUCK_AFTER)
        self._hosts = dist.new_group(backend="gloo", timeout=STUCK_AFTER) if self.backend == "nccl" else None

    def start_sum(self, values: list[float]) -> Callable[[], list[float]]:
        """Starts summing over the ranks; call the returned function for the result."""
        sums = torch.tensor(values, dtype=torch.float64)
        work = dist.all_reduce(sums, group=self._hosts, async_op=True) if self.size > 1 else None

        def result() -> list[float]:
            if work:
                work.wait()
            return sums.tolist()

        return result

    def sum(self, *values: float) -> list[float]:
        return self.start_sum(list(values))()

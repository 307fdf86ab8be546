"""This process's place among the nodes: from the flags, from Slurm, or from the launcher that started it."""

import os
import subprocess
from dataclasses import dataclass, replace
from typing import Any

from eftdist.errors import BadInput


@dataclass(frozen=True)
class Placement:
    nodes: int
    node: int
    local_ranks: int
    address: str
    port: int  # 0: any that is free
    # Set where torchrun, accelerate or deepspeed started this process as one rank.
    local_rank: int | None = None
    world: int | None = None

    @property
    def ranks(self) -> int:
        """The number of ranks. Until the nodes have met, it assumes that the others are like this one."""
        return self.world or self.nodes * self.local_ranks


def _launched(values: dict[str, Any]) -> Placement:
    env = os.environ
    world, local_rank = int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0))
    local_ranks = int(env.get("LOCAL_WORLD_SIZE") or env.get("LOCAL_SIZE") or 1)
    if values.get("nproc", local_ranks) != local_ranks:
        raise BadInput(f"--nproc is {values['nproc']}, but the launcher started {local_ranks} ranks on this node")
    if values.get("max_restarts"):
        raise BadInput(
            "under another launcher, restarting is that launcher's job: use its --max-restarts, and our --resume"
        )
    nodes, node = -(-world // local_ranks), int(env["RANK"]) // local_ranks
    return Placement(nodes, node, local_ranks, env["MASTER_ADDR"], int(env["MASTER_PORT"]), local_rank, world)


def _from_slurm(values: dict[str, Any], gpus: int) -> dict[str, Any]:
    """Reads the placement from Slurm. Each task of an srun step counts as a node."""
    env = os.environ
    tasks = int(env.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks == 1:
        return {}
    if tasks > int(env["SLURM_STEP_NUM_NODES"]) and gpus > 1:
        raise BadInput("eftdist starts a rank for each GPU itself, so run srun with --ntasks-per-node=1")
    found = {"nodes": tasks, "node_rank": int(env["SLURM_PROCID"])}
    found["master_port"] = 20_000 + int(env["SLURM_JOB_ID"]) % 10_000
    if "master_addr" not in values:
        hosts = subprocess.check_output(["scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"]], text=True)
        return found | {"master_addr": hosts.split()[0]}
    return found


def find_placement(values: dict[str, Any], gpus: int) -> Placement:
    if {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        return _launched(values)
    if values.get("nodes") != 1:
        values = _from_slurm(values, gpus) | values
    nodes, local_ranks = values.get("nodes", 1), values.get("nproc", gpus or 1)
    if values.get("node_rank", 0) >= nodes:
        raise BadInput(f"--node-rank counts from 0, so it must be below --nodes, which is {nodes}")
    if nodes == 1:
        return Placement(1, 0, local_ranks, "127.0.0.1", 0)
    if not values.keys() >= {"node_rank", "master_addr"}:
        raise BadInput(f"--nodes {nodes} needs --node-rank (0 to {nodes - 1}) and --master-addr (node 0's address)")
    return Placement(nodes, values["node_rank"], local_ranks, values["master_addr"], values.get("master_port", 29_500))


def member_placement(values: dict[str, Any], gpus: int) -> Placement:
    """`--nodes` is how many are expected at the start. One that joins later may have any --node-rank."""
    expected, node = values.get("nodes"), values.get("node_rank", 0)
    if "invite" in values:
        if given := sorted(values.keys() & {"master_addr", "master_port", "secret_file"}):
            raise BadInput(f"the invite holds the address and the secret, so leave out --{given[0].replace('_', '-')}")
        placement = replace(find_placement(values | {"nodes": 1, "node_rank": 0}, gpus), node=node)
    else:
        placement = find_placement(values | ({"nodes": max(2, expected, node + 1)} if expected else {}), gpus)
        if placement.nodes == 1:
            raise BadInput("--min-nodes needs --invite, or else --nodes, --node-rank and --master-addr")
    if placement.local_rank is not None:
        raise BadInput("--invite and --min-nodes need eftdist's own launcher, not torchrun or another")
    nodes = expected or max(placement.nodes, values["min_nodes"] if "invite" in values else 1)
    if values["min_nodes"] > nodes:
        raise BadInput(f"--min-nodes {values['min_nodes']} is more than --nodes {nodes}")
    return replace(placement, nodes=nodes)


def check_batch_fits(batch_size: int, ranks: int) -> None:
    if batch_size < ranks:
        raise BadInput(f"{ranks} ranks cannot share a batch of {batch_size} rows; use --batch-size {ranks} or more")

"""`eftdist doctor` on real ranks, sound and with faults put in."""

import json
import os
import signal

import pytest
import torch

from eftdist.models import spec
from eftdist.parallel import transport, vote
from eftdist.run.config.exchanges import EXCHANGES
from eftdist.run.engines.sharded import ShardedEngine
from tests.harness import free_port

DOCTOR = "doctor --model small.json --seq-len 8 --no-compile"


@pytest.fixture
def cli(cli):
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    (cli.folder / "small.json").write_text(json.dumps(shape))
    return cli


def report_in(output):
    return json.JSONDecoder().raw_decode(output[output.index('{\n  "') :])[0]


def with_result(report, result):
    return {check["name"]: check for check in report["checks"] if check["result"] == result}


@pytest.mark.slowest
def test_two_sound_nodes_pass_and_measure_their_link(cli):
    meeting = f"--precision bf16 --nproc 2 --nodes 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    first, second = (cli.start(f"{DOCTOR} {meeting} --node-rank {flags}") for flags in ("0 --json", "1"))
    report, table = report_in(first.wait()), second.wait()
    passed = with_result(report, "ok")
    assert report["passed"] and len(report["nodes"]) == 2
    assert {f"exchange {name}{how}" for name in EXCHANGES for how in ("", ", resumed", ", offloaded")} <= passed.keys()
    assert all(rank["tokens_per_s"] > 0 for rank in passed["speed"]["ranks"]) and len(passed["speed"]["ranks"]) == 4
    assert passed["link"]["ranks"][0]["bits_per_s"] > 0
    assert with_result(report, "skipped")["pass, compiled"]["detail"] == "--no-compile"
    assert "4 ranks on 2 nodes" in table and "No check failed." in table


def three_faults():
    """Rank 1's recomputed pass is off, a vote counts one ballot, and a resume forgets the state."""
    loss, majority = spec.ModelSpec.loss, vote.majority

    def skewed(self, model, **options):
        sound = loss(self, model, **options)
        return lambda batch: sound(batch) * (1.01 if options["recompute"] and os.environ["RANK"] == "1" else 1)

    spec.ModelSpec.loss = skewed
    vote.majority = lambda ballots, real, keys: majority(ballots[:1], real, keys)
    ShardedEngine.load = lambda *arguments: None


@pytest.mark.slow
def test_each_fault_fails_its_own_check_and_names_a_flag(cli):
    report = report_in(cli(f"{DOCTOR} --nproc 2 --json", expect=1, before=three_faults))
    failed = with_result(report, "failed")
    resumes = {f"exchange {name}, resumed" for name in EXCHANGES}
    assert not report["passed"] and failed.keys() == {"pass, recomputed", "exchange vote", *resumes}
    assert "(rank 1 on node 0)" in failed["pass, recomputed"]["detail"]
    assert failed["pass, recomputed"]["avoid"] == "--no-activation-checkpointing"
    assert failed["exchange vote"]["avoid"] == "--exchange dense"


def crash_on_packed_messages():
    send = transport.Transfer.send

    def crashing(self, outgoing):
        if any(x.dtype == torch.uint8 for x in outgoing.values()):
            os.kill(os.getpid(), signal.SIGKILL)
        return send(self, outgoing)

    transport.Transfer.send = crashing


def test_a_crash_still_gives_the_table_and_the_flag(cli):
    output = cli(DOCTOR, expect=1, before=crash_on_packed_messages)
    assert "To avoid the fault in 'exchange onebit', train with --exchange dense." in output
    assert "killed by SIGKILL" in output and "not reached" in output


@pytest.mark.gpu
def test_the_cards_pass(cli):
    del cli.environment["CUDA_VISIBLE_DEVICES"]
    assert "pass, CUDA graph" in with_result(report_in(cli.start("doctor --json").wait(timeout=390)), "ok")

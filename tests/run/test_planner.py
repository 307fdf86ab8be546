"""`--dry-run` for machines that are not at hand."""

import pytest

from eftdist.parallel.base import Sizes
from eftdist.rounds.costs import TCP_PAYLOAD, Local, relayed_rate
from eftdist.units import LinkRates
from tests.harness import free_port

LONG_ROWS = "--seq-len 2048 --batch-size 128 --exchange local --link 20mbit/300mbit"


def under(exchange, found):
    return next(each for each in found["forecasts"][found["nodes"] > 1 :] if each["exchange"] == exchange)


@pytest.mark.parametrize(
    ("flags", "recomputes"),
    [
        ("--model llama-1b --opt muon --gpu rtx4090 --nodes 2", False),
        ("--model llama-3b --opt muon --gpu rtx4090 --nodes 2", True),
        ("--model llama-7b --opt eftom --gpu 4xrtx4090 --nodes 2 --engine deepspeed --zero-stage 3", True),
    ],
)
def test_auto_makes_large_models_fit_a_24_gb_gpu(plan, flags, recomputes):
    found = plan(f"{flags} {LONG_ROWS}")
    assert (found["fits"], found["offload"], found["activation_checkpointing"]) == (True, "optimizer", recomputes)
    assert found["card_bytes"] < 0.8 * 24 * 2**30 and found["host_bytes"] > 12 * found["parameters"]
    assert not plan(f"{flags} {LONG_ROWS} --offload none --no-activation-checkpointing")["fits"]


def test_auto_takes_the_least_that_fits_and_files_spare_the_host(plan):
    line = f"--model llama-1b --opt muon --nodes 2 {LONG_ROWS} --micro-batch-size 1"
    assert [plan(f"{line} --gpu {gpu}")["offload"] for gpu in ("a100", "rtx5090", "rtx4090")] == [
        "none",
        "outer",
        "optimizer",
    ]
    in_memory, mapped = (plan(f"{line} --gpu rtx4090 {more}") for more in ("", "--offload-dir state"))
    moved = in_memory["host_bytes"] - mapped["host_bytes"]
    assert moved == pytest.approx(mapped["kinds_of_node"][0]["offload_dir_bytes"]) and moved > 11 * mapped["parameters"]


def test_recomputing_and_offloading_are_not_free(plan):
    line = "--model llama-1b --seq-len 2048 --batch-size 128 --gpu h100"
    plain, recomputed, offloaded = (
        under("dense", plan(f"{line} {more}"))["step_seconds"]
        for more in ("", "--activation-checkpointing", "--offload optimizer")
    )
    assert 1.3 < recomputed / plain < 4 / 3
    assert offloaded - plain == pytest.approx(16 * 1.34e9 / 12e9, rel=0.01)


def test_unequal_nodes_share_rows_by_speed_and_need_one_precision_only_in_lockstep(plan):
    line = f"--model llama-350m {LONG_ROWS}"
    slow, mixed, fast = (plan(f"{line} --gpu {gpus}") for gpus in ("3090,3090", "rtx3090,rtx4090", "4090,4090"))
    seconds = [under("local", each)["step_seconds"] for each in (slow, mixed, fast)]
    assert 2 / seconds[1] == pytest.approx(1 / seconds[0] + 1 / seconds[2], rel=0.03)
    assert "--invite invite" in mixed["command"]
    old = plan(f"{line} --gpu t4,2xt4,rtx3060")
    assert (old["precision"], old["ranks"], len(old["kinds_of_node"])) == ("fp32", 4, 3)
    with_a_2080 = plan(f"{line} --gpu 4090,2080")
    assert under("local", with_a_2080)["step_seconds"] < with_a_2080["forecasts"][0]["step_seconds"]
    assert "--precision" not in with_a_2080["command"]


@pytest.mark.parametrize(("rounds", "measured"), [(27, 1.87), (65, 2.15), (80, 2.44), (195, 2.73)])
def test_what_four_nodes_are_forecast_to_gain_is_near_what_the_benchmark_measured(rounds, measured):
    sizes = Sizes(10**6, 10**6, 2, 2, 4, nodes=4, ranks_per_node=1, device_type="cpu", round_steps=8)
    assert 4 / Local.steps_to_match(sizes, 8 * rounds, [1] * 4) == pytest.approx(measured, rel=0.06)


def test_a_budget_counts_the_rounds_that_it_expects_and_so_a_slow_link_gets_a_smaller_model(plan):
    line = "--config modern --budget 12h --gpu rtx4090 --nodes 8 --exchange local --link"
    fast, slow = (plan(f"{line} {link}") for link in ("1gbit", "2mbit"))
    assert slow["parameters"] < fast["parameters"]


def test_a_relay_spares_the_uplink_unless_the_node_hosts_it():
    home = LinkRates(20, 30)
    rates = [[relayed_rate(home, nodes, hosts) / TCP_PAYLOAD for nodes in (2, 3, 8)] for hosts in (False, True)]
    assert rates == [pytest.approx([20, 15, 15]), pytest.approx([20, 20 / 4, 20 / 14])]


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ("--gpu 3090,4090 --nodes 3 --link 1gbit", "--gpu lists 2 nodes, and --nodes is 3"),
        ("--gpu 3090,4090", "give their link's rate"),
        ("--gpu 0x4090", "from 1 to 256 GPUs"),
        ("--gpu ,", "--gpu needs a name"),
        ("--gpu 2x4090 --nproc 4", "not in both"),
    ],
)
def test_a_list_of_gpus_that_makes_no_sense_is_refused(plan, flags, error):
    assert error in plan(flags, expect=2)


@pytest.mark.slow
def test_the_suggested_command_trains(cli):
    line = "pretrain --config tiny.yaml --steps 30k --stop-at 2 --batch-size 256 --seq-len 128 --no-compile"
    meeting = f"--master-addr 127.0.0.1 --master-port {free_port()}"
    output = cli(f"{line} --gpu gtx1660,rtx2060 --link 2mbit/30mbit {meeting} --dry-run")
    coordinate, start, join = (x.removeprefix("eftdist ") for x in output.splitlines() if x.startswith("eftdist "))
    cli.start(coordinate).until_output("Listening")
    (cli.folder / "invite").write_text((cli.folder / "hub/invite").read_text())
    for node in (cli.start(start), cli.start(f"{join} --out other --stop-at 2 --no-compile")):
        assert "Paused after step 2" in node.wait()

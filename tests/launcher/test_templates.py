"""The scripts in launch/. Stand-ins record the commands that a script would start, and the tests then run those."""

import json
import os
import shlex
import subprocess

import pytest

from tests.harness import REPOSITORY, free_port, needs_namespaces

MICRO = "pretrain --config micro.yaml"


def commands_of(cli, script, arguments, srun_exits=0, expect=0, **environment):
    """Returns the lines that the script gives to eftdist, deepspeed, srun and scontrol."""
    programs, log = cli.folder / "bin", cli.folder / "commands"
    programs.mkdir(exist_ok=True)
    log.write_text("")
    for name, code in {"eftdist": 0, "deepspeed": 0, "scontrol": 0, "srun": srun_exits}.items():
        (programs / name).write_text(f'#!/bin/bash\necho {name} "${{@@Q}}" >> {log}\nexit {code}\n')
        (programs / name).chmod(0o755)
    environment |= {"PATH": f"{programs}:{os.environ['PATH']}"}
    command = [REPOSITORY / "launch" / script, *shlex.split(arguments)]
    if script.endswith(".sbatch"):
        command.insert(0, "bash")
    assert subprocess.run(command, env=environment, capture_output=True).returncode == expect
    return [shlex.join(shlex.split(line)) for line in log.read_text().splitlines()]


def after_eftdist(line):
    return line.partition("eftdist ")[2]


def test_node_sh_starts_nodes_that_train_together(cli):
    cli.shared(f"{MICRO} --nproc 2 --exchange onebit", "ours")
    flags = f"--config micro.yaml --exchange onebit --master-port {free_port()} --out 'two nodes'"
    lines = [commands_of(cli, "node.sh", f"{node} 2 127.0.0.1 {flags}")[0] for node in range(2)]
    for node in [cli.start(after_eftdist(line)) for line in lines]:
        node.wait()
    assert cli.weights("two nodes") == cli.weights("ours")


def test_the_slurm_job_requeues_itself_after_a_pause_and_then_resumes(cli):
    flags = "--config micro.yaml --out run"
    line, requeue = commands_of(cli, "slurm.sbatch", flags, srun_exits=75, expect=75, SLURM_JOB_ID="7")
    assert requeue == "scontrol requeue 7"
    assert commands_of(cli, "slurm.sbatch", flags, srun_exits=1, expect=1) == [line]
    cli(f"{after_eftdist(line)} --time-limit 0.001s", expect=75)
    cli(after_eftdist(line))
    cli.shared(MICRO, "undisturbed")
    assert cli.weights("run") == cli.weights("undisturbed")


def test_deepspeed_sh_gives_each_program_flags_that_it_takes(cli):
    runner = pytest.importorskip("deepspeed.launcher.runner")
    flags = "--config micro.yaml --zero-stage 2 --out run"
    (line,) = commands_of(cli, "deepspeed.sh", flags, DEEPSPEED_OPTIONS="--num_accelerators 2")
    launch = runner.parse_args(shlex.split(line)[1:])
    assert (launch.num_gpus, launch.module, launch.no_local_rank, launch.user_script) == (2, True, True, "eftdist")
    assert '"engine": "deepspeed"' in cli(f"{shlex.join(launch.user_args)} --dry-run --json")


@pytest.mark.slow
@needs_namespaces
def test_shaped_link_sh_measures_one_node_and_two(cli):
    (line,) = commands_of(cli, "shaped-link.sh", "100mbit --config micro.yaml --steps 4 --exchange onebit --out link")
    cli(after_eftdist(line))
    measured = json.loads((cli.folder / "link/scale.json").read_text())["measured"]
    assert [(row["nodes"], row["link"]) for row in measured] == [(1, None), (2, 100e6)]


@pytest.mark.parametrize("script", ["node.sh", "shaped-link.sh"])
def test_a_script_without_its_arguments_starts_nothing(cli, script):
    assert commands_of(cli, script, "", expect=2) == []

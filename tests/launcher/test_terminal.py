"""A run outlives whatever it prints to."""

import fcntl
import os
import select
import signal
import termios
from functools import partial

import pytest

from eftdist import processes
from eftdist.cli import terminal

ENDLESS = "pretrain --config micro.yaml --out run --nproc 2 --steps 100k --warmup 10 --no-compile"


def assert_paused_and_saved(cli, command):
    command.wait(75, timeout=60)
    assert (cli.folder / f"run/checkpoints/step-{cli.metrics('run')[-1]['step']:08}").is_dir()


def redirect(path):
    descriptor = os.open(path, os.O_WRONLY)
    for standard in (1, 2):
        os.dup2(descriptor, standard)


def test_a_terminal_that_hangs_up_pauses_the_run(cli):
    ours, theirs = os.openpty()

    command = cli.start(ENDLESS, before=partial(take_terminal, os.ttyname(theirs)), TERM="xterm")
    shown = b""
    while b"tokens/s" not in shown:  # the live view
        assert select.select([ours], [], [], 60)[0], shown
        shown += os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
    assert_paused_and_saved(cli, command)


def take_terminal(path):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under nohup
    os.setpgid(0, os.getpgid(os.getppid()))  # the leader of a process group cannot start a session
    os.setsid()
    redirect(path)
    fcntl.ioctl(os.open(path, os.O_RDWR), termios.TIOCSCTTY, 0)
    terminal.out.is_interactive = True  # rich decided that on import


def test_under_nohup_a_hang_up_changes_nothing(cli):
    command = cli.start(ENDLESS, before=partial(signal.signal, signal.SIGHUP, signal.SIG_IGN))
    command.until(lambda: cli.metrics("run"))
    os.killpg(command.process.pid, signal.SIGHUP)
    steps = len(cli.metrics("run"))
    command.until(lambda: len(cli.metrics("run")) > steps + 20)
    command.process.terminate()
    assert_paused_and_saved(cli, command)


@pytest.mark.slow
@pytest.mark.parametrize("reader", ["ends", "stalls"])
def test_one_ctrl_c_saves_whatever_became_of_the_pipe(cli, reader):
    os.mkfifo(pipe := cli.folder / "pipe")
    command = cli.start(ENDLESS, before=partial(redirect, pipe))
    with pipe.open("rb") as tee:
        fcntl.fcntl(tee, fcntl.F_SETPIPE_SZ, 4096)
        assert tee.read(1)
        if reader == "ends":
            tee.close()
        command.until(lambda: len(cli.metrics("run")) > 80)  # lines enough to fill the pipe
        os.killpg(command.process.pid, signal.SIGINT)
        assert_paused_and_saved(cli, command)


def spawning_onto_a_full_disk():
    redirect("/dev/full")
    start = processes.start
    processes.start = lambda function, *arguments, cuda: start(function, *arguments, cuda=True)


@pytest.mark.slowest
def test_spawned_ranks_train_as_forked_ones_do_with_no_room_for_output(cli):
    line = "pretrain --config micro.yaml --nproc 2 --exchange onebit"
    cli.shared(line, "forked")
    cli(f"{line} --out spawned", before=spawning_onto_a_full_disk)
    assert cli.weights("spawned") == cli.weights("forked")

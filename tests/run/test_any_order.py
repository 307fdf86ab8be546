"""Any order of resume, branch, fork, change, pause and restart gives the rows, the rate and the end that were asked."""

import os
import signal
from collections import Counter

import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from eftdist.run.checkpoint.format import newest_manifest
from tests.data.helpers import jsonl
from tests.harness import free_port

BATCH_SIZE = 4
LEGS = st.tuples(
    st.sampled_from(["branch", "fork", "change"]),
    st.integers(4, 9),  # steps
    st.sampled_from([None, 0.003]),  # --lr
    st.sampled_from([None, "a.jsonl", "b.jsonl"]),  # --data
    st.sampled_from([None, "pause", "kill"]),
)


class Lineage:
    """What the user expects, by the manual alone."""

    def __init__(self, cli, name):
        self.cli, self.name, self.count, self.invite = cli, name, 0, None
        self.step, self.lr, self.data, self.is_fine_tuned, self.rows = 4, 0.01, "a.jsonl", False, Counter()
        self.rows[self.data] = self.step * BATCH_SIZE
        self.out = f"{name}-0"
        cli(f"pretrain --config micro.yaml --data a.jsonl --steps 4 --schedule constant --warmup 0 --out {self.out}")

    def run(self, line, interruption):
        line = f"{line} --out {self.out}"
        if interruption == "pause":
            self.cli(f"{line} --stop-at {self.step + 2}")
        if interruption == "kill":
            command = self.cli.start(f"{line} --save-every 1")
            command.until(lambda: any(x["step"] > self.step + 1 for x in self.cli.metrics(self.out)))
            os.killpg(command.process.pid, signal.SIGKILL)
            command.process.join()
        self.cli(line)

    def new_run(self, way, flags, interruption):
        parent, self.count = self.out, self.count + 1
        self.out, self.invite = f"{self.name}-{self.count}", None
        self.run(f"pretrain --{way}-from {parent} {flags} --resume", interruption)

    def become_a_project(self):
        hub = f"{self.name}-hub-{self.count}"
        self.cli.start(f"coordinate --out {hub} --master-addr 127.0.0.1 --master-port {free_port()}").until_output(
            "List"
        )
        self.new_run("branch", f"--invite {hub}/invite --sync-every 4 --steps {self.step + 4}", None)
        self.invite, self.step = hub, self.step + 4
        self.rows[self.data] += 4 * BATCH_SIZE

    def go_on(self, way, steps, lr, data, interruption):
        if way == "change" and not self.invite:
            self.become_a_project()
        flags = f"--warmup 0 --lr {lr}" if lr else "--warmup 0"
        if data or way == "fork":
            self.data = data or self.data
            flags += f" --data {self.data}"
        if way == "fork":
            self.step, self.rows = 0, Counter()
            self.lr, self.is_fine_tuned = self.lr if self.is_fine_tuned else self.lr / 10, True
            self.new_run(
                way, f"{flags} --steps {steps} --batch-size 4 --eval-rows 4 --log-every 1 --no-pack", interruption
            )
        elif way == "branch":
            self.new_run(way, f"{flags} --steps {self.step + steps} --exchange dense", interruption)
        else:
            self.cli(f"change {self.invite}/owner {flags} --steps +{steps}")
            self.run(f"join {self.invite}/invite --data {self.data}", interruption)
        self.lr, first_step, self.step = lr or self.lr, self.step, self.step + steps
        self.rows[self.data] += steps * BATCH_SIZE

        lines = [line for line in self.cli.metrics(self.out) if line["step"] > first_step]
        assert lines[-1]["step"] == self.cli.summary(self.out)["step"] == self.step
        assert [line["lr"] for line in lines] == pytest.approx([self.lr] * len(lines))
        sources = newest_manifest(self.cli.folder / self.out / "checkpoints")["position"]["sources"]
        assert {source["name"]: source["taken"] for source in sources} == self.rows
        assert sources[0]["name"] == self.data


@pytest.mark.slow
@settings(max_examples=3, phases=[Phase.explicit, Phase.generate])
@example(
    legs=[
        ("change", 5, None, "b.jsonl", "pause"),
        ("branch", 4, 0.003, "a.jsonl", "kill"),
        ("fork", 4, None, None, None),
    ]
)
@given(legs=st.lists(LEGS, min_size=2, max_size=3))
def test_the_rows_the_rate_and_the_end_are_those_that_were_asked_for(cli, legs):
    for name in "ab":
        (cli.folder / f"{name}.jsonl").write_text(jsonl(f"{name} {number}" for number in range(400)))
    lineage = Lineage(cli, f"run{len(cli.started)}")
    for leg in legs:
        lineage.go_on(*leg)

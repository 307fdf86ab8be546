"""Users' own loops as nodes of a project, and the examples of the manual."""

import json
import re
import signal
import sys
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard

from eftdist.exchange import LocalSteps, ShardedOptimizer
from eftdist.rounds.net import visitor
from tests.coordinator.conftest import HOMES, Homes, _prepare, homes, send  # noqa: F401
from tests.harness import REPOSITORY, on_ranks

EXAMPLES = REPOSITORY / "docs/examples"


def make_model(hidden=64):
    return nn.Sequential(nn.Linear(16, hidden), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Linear(hidden, 1))


def loss_of(model):
    x = torch.randn(32, 16)
    return (model(x) - x.abs().sum(1, keepdim=True)).square().mean()


def train(model, optimizer, pause=0.0):
    own_steps = 0
    while not optimizer.done:
        loss = loss_of(model)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step(loss=loss, tokens=32)
        own_steps += 1
        time.sleep(pause)
    return own_steps


def main():
    """A friend's script. Its first weights are its own."""
    name, steps, pause = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
    torch.seed()
    model = make_model()
    optimizer = LocalSteps(torch.optim.AdamW(model.parameters(), 1e-2), invite="hub/invite", steps=steps)
    own_steps = train(model, optimizer, pause)
    optimizer.finish()
    torch.save(model.state_dict(), f"{name}.pt")
    print(json.dumps({"own_steps": own_steps, "loss": loss_of(model.eval()).item()}))


def start(homes, home, line, module=__name__):  # noqa: F811
    enter = partial(_prepare, homes.link and homes.link.namespace(home), None)
    return homes.cli.start(line, module=module, before=enter)


def result(command):
    return json.loads(command.wait().splitlines()[-1])


def assert_same(one, other):
    assert one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


@pytest.fixture
def invite(cli):
    local = Homes(cli, None)
    local.coordinate()
    return cli.folder / "hub/invite"


def test_two_homes_one_killed_and_started_again_end_with_one_model_which_fetch_gets_too(cli, homes):  # noqa: F811
    homes.coordinate()
    ann, bob = start(homes, 0, "ann 1500 0.004"), start(homes, 1, "bob 1500 0.004")
    ann.until(
        lambda: [x["state"] for x in homes.status()["nodes"]] == ["training"] * 2 and homes.status()["step"] > 100
    )
    send(bob, signal.SIGKILL)
    results = [result(each) for each in (start(homes, 1, "bob 1500 0.004"), ann)]
    assert all(each["own_steps"] > 100 and each["loss"] < 3 for each in results), "the best constant has 5.8"
    assert result(start(homes, 2, "late 1500 0"))["own_steps"] == 0
    homes.start(3, "fetch hub/invite --out fetched").wait()
    for other in ("bob", "late"):
        assert_same(torch.load(cli.folder / "ann.pt"), torch.load(cli.folder / f"{other}.pt"))
    assert_same(torch.load(cli.folder / "ann.pt"), load_file(cli.folder / "fetched/model.safetensors"))

    status, history = homes.status(), homes.at_home(HOMES, visitor.history, homes.invite)["losses"]
    assert (status["state"], status["step"], status["health"]["state"]) == ("done", 1500, "done")
    assert history[-1]["loss"] < history[0]["loss"] / 10 and status["tokens"] == pytest.approx(1500 * 32, rel=0.1)
    assert "training script" in homes.join(2).wait(2)
    assert "training script" in homes.start(HOMES, "change hub/owner --lr 0.1").wait(2)
    assert "training script" in homes.pretrain(2).wait(2)


def test_a_faster_node_takes_more_steps_and_a_frozen_one_holds_nobody_up(cli, homes):  # noqa: F811
    homes.coordinate()
    slow = start(homes, 1, "slow 600 0.05")
    slow.until(lambda: homes.status()["step"] > 2)
    fast = start(homes, 0, "fast 600 0.002")
    fast.until(lambda: [x["state"] for x in homes.status()["nodes"]] == ["training"] * 2)
    send(slow, signal.SIGSTOP)
    fast.until(lambda: max(node.get("step", 0) for node in homes.status()["nodes"]) > homes.status()["step"] + 100)
    send(slow, signal.SIGCONT)
    assert result(fast)["own_steps"] > 3 * result(slow)["own_steps"]


def test_one_node_takes_exactly_the_projects_steps_and_ends_where_its_own_optimizer_would(invite):
    def trained(wrap):
        torch.manual_seed(0)
        model = nn.Linear(16, 1)
        optimizer = wrap(torch.optim.AdamW(model.parameters(), 0.1))
        model.load_state_dict({"weight": torch.ones(1, 16), "bias": torch.ones(1)})
        for _ in range(30):
            assert not getattr(optimizer, "done", False)
            optimizer.zero_grad()
            loss_of(model).backward()
            optimizer.step()
        assert getattr(optimizer, "done", True)
        return nn.utils.parameters_to_vector(model.parameters())

    ours, plain = trained(partial(LocalSteps, invite=invite, steps=30)), trained(lambda inner: inner)
    assert (ours - plain).norm() < 0.002 * (plain - 1).norm()


def with_frozen_layer(seed=0, hidden=64):
    torch.manual_seed(seed)
    model = make_model(hidden)
    model[0].requires_grad_(False)
    return model


def test_a_node_whose_model_differs_is_refused_with_the_tensors_name_and_one_that_stops_early_hands_in(invite):
    def node(model):
        return LocalSteps(torch.optim.SGD(model.parameters(), 0.01), invite=invite, steps=1000)

    first = node(model := with_frozen_layer())
    for _ in range(5):
        first.zero_grad()
        loss_of(model).backward()
        first.step()
    own = model[3].bias.item()
    first.finish()
    for other, why in [
        (with_frozen_layer(seed=1), "the frozen `0.weight` has other values"),
        (with_frozen_layer(hidden=32), r"`1.weight` has the shape \[32\] here"),
        (make_model(), "`0.weight` is trained here"),
    ]:
        with pytest.raises(ValueError, match=why):
            node(other).zero_grad()
    second = node(later := with_frozen_layer())
    assert second.progress == 5 / 1000 and later[3].bias.item() == pytest.approx(own, rel=0.01)
    assert_same(model.state_dict(), later.state_dict())
    second.finish()


def _node_of_two_ranks(rank, size, kind, invite):
    torch.manual_seed(0)
    model = whole = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))
    if kind == "DDP":
        model = nn.parallel.DistributedDataParallel(whole)
    if kind == "FSDP2":
        fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (size,)))
    inner = torch.optim.AdamW(model.parameters(), 1e-2)
    if kind == "ShardedOptimizer":
        inner = ShardedOptimizer(model.parameters(), "adamw", 1e-2, exchange="dense")
    torch.manual_seed(rank)
    optimizer = LocalSteps(inner, invite=invite, steps=40)
    if kind == "nothing":
        with pytest.raises(ValueError, match="Wrap the model in DistributedDataParallel"):
            optimizer.zero_grad()
        return None
    assert train(model, optimizer) == 40
    return {name: x.full_tensor() if hasattr(x, "full_tensor") else x.clone() for name, x in whole.state_dict().items()}


@pytest.mark.parametrize("kind", ["DDP", "FSDP2", "ShardedOptimizer", "nothing"])
def test_a_node_may_have_several_ranks(cli, invite, kind):
    weights = on_ranks(2, _node_of_two_ranks, kind, invite)
    if kind != "nothing":
        cli("fetch hub/invite --out fetched")
        for each in weights:
            assert_same(each, load_file(cli.folder / "fetched/model.safetensors"))


@pytest.mark.parametrize(("name", "lines"), [("images", 4), ("trainer", 2), ("sft_lora", 2)])
def test_an_example_marks_every_line_that_uses_eftdist(name, lines):
    code = (EXAMPLES / f"{name}.py").read_text().split('"""', 2)[2].splitlines()
    using = [line for line in code if re.search(r"LocalSteps|optimizer\.(done|progress|finish)", line)]
    assert len(using) == lines and all(line.endswith("# eftdist") for line in using)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags", "file", "highest_loss"),
    [("images", "--steps 400", "", 0.8), ("trainer", "--steps 200", "/model.safetensors", 2.8)],
)
def test_an_example_gives_two_friends_one_model(cli, invite, name, flags, file, highest_loss):
    friends = [cli.start(f"hub/invite {flags} --out {out}", module=f"docs.examples.{name}") for out in ("ann", "bob")]
    assert all(result(friend)["loss"] < highest_loss for friend in friends)
    ann, bob = ((load_file if file else torch.load)(cli.folder / f"{out}{file}") for out in ("ann", "bob"))
    assert_same(ann, bob)


@pytest.mark.slowest
def test_the_lora_example_sends_only_its_lora(cli, invite):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=["*.json", "*.safetensors"])
    except Exception:
        pytest.skip("needs SmolLM2-135M from the hub")
    assert result(cli.start("hub/invite --steps 3 --eval-rows 2", module="docs.examples.sft_lora"))["own_steps"] == 3
    cli("fetch hub/invite --out fetched")
    fetched = load_file(cli.folder / "fetched/model.safetensors")
    saved = load_file(cli.folder / "lora/adapter_model.safetensors")
    assert_same({name.replace(".default", ""): x for name, x in fetched.items()}, saved)
    assert all(x.abs().sum() for name, x in saved.items() if "lora_B" in name)


class Spy(torch.utils.data.Dataset):
    def __init__(self):
        self.seen = []

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        self.seen.append(index)
        return {"x": torch.ones(16)}


class Regression(nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


def run_trainer(invite, out, stops_after=None):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    from eftdist.callbacks import LocalStepsCallback

    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **parts):
            control.should_training_stop |= state.global_step == stops_after

    settings = TrainingArguments(
        out, max_steps=20, learning_rate=0.02, logging_steps=1, use_cpu=True, disable_tqdm=True
    )
    trainer = Trainer(Regression(16, 1), settings, train_dataset=Spy(), callbacks=[Stop(), LocalStepsCallback(invite)])
    trainer.train()
    rates = [line["learning_rate"] for line in trainer.state.log_history if "learning_rate" in line]
    return rates, trainer.train_dataset.seen[:16], trainer.model.weight.detach()


def test_a_trainers_rate_and_end_follow_the_project_and_each_node_has_its_own_order(cli, invite):
    first_rates, first_rows, _ = run_trainer(invite, cli.folder / "first", stops_after=8)
    later_rates, later_rows, _ = run_trainer(invite, cli.folder / "later")
    assert first_rates + later_rates == pytest.approx([0.02 * (1 - step / 20) for step in range(20)])
    assert first_rows != later_rows


def _trainer_under_ddp(rank, size, invite, out):
    import os

    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "LOCAL_WORLD_SIZE": "2"}
    return run_trainer(invite, out)


@pytest.mark.slow
def test_a_trainer_on_two_ranks_is_one_node(cli, invite):
    (rates, rows, weight), (_, other_rows, other_weight) = on_ranks(2, _trainer_under_ddp, invite, cli.folder / "out")
    cli("fetch hub/invite --out fetched")
    assert len(rates) == 20 and not set(rows) & set(other_rows) and torch.equal(weight, other_weight)
    assert torch.equal(weight, load_file(cli.folder / "fetched/model.safetensors")["weight"])

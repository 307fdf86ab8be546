"""What people do to an optimizer and to a model after making them. Each is right, or is refused by name."""

import copy
import pickle

import pytest
import torch
from torch import nn

from eftdist.exchange import LocalSteps, ShardedOptimizer
from eftdist.optim import EFToM, Muon, RuleOptimizer
from tests.harness import on_ranks


def take_steps(model, optimizer, count):
    for _ in range(count):
        x = torch.randn(64, 16)
        loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().clone()


def two_layers():
    return nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))


WRAPPERS = {
    "LocalSteps": lambda model, lr: LocalSteps(torch.optim.SGD(model.parameters(), lr), sync_every=8),
    "ShardedOptimizer": lambda model, lr: ShardedOptimizer(model.parameters(), "sgd", lr, exchange="dense"),
}


def _on_two_ranks(rank, size):
    found = {}
    torch.manual_seed(rank)
    model = nn.Linear(16, 1)
    optimizer = LocalSteps(torch.optim.SGD(model.parameters(), 0.1))
    found["before finish"] = take_steps(model, optimizer, 30)
    optimizer.finish()
    found["after finish"] = take_steps(model, torch.optim.SGD(model.parameters(), 0), 1)
    take_steps(model, optimizer, 50)
    sent = optimizer.bytes_sent
    take_steps(model, optimizer, 50)
    found["goes on"] = optimizer.bytes_sent > sent
    optimizer.finish()

    for name, wrap in WRAPPERS.items():
        model = nn.Linear(16, 1)
        optimizer = wrap(model, 1e-6)
        model.load_state_dict({"weight": torch.arange(16.0)[None], "bias": torch.ones(1)})
        loaded = weights(model)
        take_steps(model, optimizer, 20)
        getattr(optimizer, "finish", int)()
        found[f"{name} moved"] = (weights(model) - loaded).abs().max().item()

        model = two_layers()
        optimizer = wrap(model, 0.01)
        take_steps(model, optimizer, 10)
        getattr(optimizer, "finish", int)()
        found[f"{name} statistics"] = model[1].running_mean.tolist()

    with pytest.raises(ValueError, match="would send full gradients"):
        LocalSteps(
            torch.optim.SGD(nn.parallel.DistributedDataParallel(model := nn.Linear(2, 2)).parameters(), 0.1),
            model=nn.parallel.DistributedDataParallel(model),
        )
    optimizer = LocalSteps(torch.optim.SGD((model := nn.Linear(2, 2)).parameters(), 0.1))
    model = nn.parallel.DistributedDataParallel(model)
    with pytest.raises(ValueError, match="would send full gradients"):
        optimizer.zero_grad()
    return found


def test_on_two_ranks_no_work_no_loaded_weight_and_no_statistic_is_lost():
    first, second = on_ranks(2, _on_two_ranks)
    assert first["after finish"] < 1e-3 and first["before finish"] < 1e-3 and first["goes on"]
    for name in WRAPPERS:
        assert first[f"{name} moved"] < 0.01
        assert first[f"{name} statistics"] == second[f"{name} statistics"] and any(first[f"{name} statistics"])


@pytest.mark.parametrize("name", WRAPPERS)
def test_unfreezing_a_layer_later_is_refused(name):
    model = two_layers()
    model[0].requires_grad_(False)
    optimizer = WRAPPERS[name](model, 0.01)
    take_steps(model, optimizer, 2)
    model[0].requires_grad_(True)
    with pytest.raises(RuntimeError, match="frozen"):
        take_steps(model, optimizer, 1)


def test_what_local_steps_cannot_follow_is_refused_by_name():
    optimizer = WRAPPERS["LocalSteps"](model := two_layers(), 0.01)
    take_steps(model, optimizer, 2)
    copy.deepcopy(model).load_state_dict(pickle.loads(pickle.dumps(model)).state_dict())
    take_steps(model, optimizer, 1)
    with pytest.raises(RuntimeError, match="add every parameter group before"):
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    with pytest.raises(TypeError, match="state_dict"):
        copy.deepcopy(optimizer)
    model.load_state_dict(two_layers().state_dict())
    with pytest.raises(RuntimeError, match="loaded after training began"):
        take_steps(model, optimizer, 1)


def test_schedulers_hooks_and_a_grad_scaler_take_local_steps_as_they_take_the_inner_optimizer():
    def trained(wrap):
        torch.manual_seed(0)
        optimizer, calls = wrap(torch.optim.SGD((model := nn.Linear(16, 1)).parameters(), 0.1, momentum=0.9)), []
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=13)
        optimizer.register_step_post_hook(lambda *arguments: calls.append(None))
        scaler = torch.amp.GradScaler("cpu")
        for step in range(12):
            optimizer.zero_grad()
            scaler.scale(model(torch.randn(4, 16)).square().mean() * (torch.inf if step == 5 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
        return weights(model), len(calls)

    (ours, our_calls), (plain, calls) = trained(lambda inner: LocalSteps(inner, sync_every=4)), trained(lambda x: x)
    assert torch.allclose(ours, plain, atol=1e-6) and our_calls == calls == 11


@pytest.mark.parametrize("make", [RuleOptimizer, ShardedOptimizer])
def test_betas_are_read_as_torch_reads_them(make):
    ours, theirs = (nn.Parameter(torch.ones(200)) for _ in range(2))
    group = {"rule": "adamw", "betas": (0.5, 0.7), "weight_decay": 0.1}
    optimizers = (
        make([{"params": [ours]} | group], "eftom", 0.01),
        torch.optim.AdamW([theirs], 0.01, (0.5, 0.7), 1e-8, 0.1),
    )
    for step in range(10):
        for param, optimizer in zip((ours, theirs), optimizers, strict=True):
            optimizer.zero_grad()
            (param * torch.arange(200.0).add(step).sin()).sum().backward()
            optimizer.step()
    assert torch.allclose(ours, theirs, atol=1e-6)


@pytest.mark.parametrize("setting", [{"betas": (0.9, 0.99)}, {"eps": 1e-6}, {"nesterov": True}, {"maximize": True}])
@pytest.mark.parametrize("make", [EFToM, Muon])
def test_a_groups_setting_that_the_rule_cannot_read_is_refused(make, setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        make([{"params": [nn.Parameter(torch.ones(4, 4))]} | setting])


@pytest.mark.parametrize("exchange", ["dense", "onebit"])
def test_rowadam_steps_a_short_tensor_at_its_rate_unless_its_state_is_from_before(exchange):
    def first_step(is_old):
        param = nn.Parameter(torch.zeros(32))
        optimizer = ShardedOptimizer([param], "rowadam", 0.01, exchange=exchange, lead=0)
        state = optimizer.state_dict()
        if is_old:
            del state["param_groups"][0]["counts_padding"]
        optimizer.load_state_dict(state)
        param.sum().backward()
        optimizer.step()
        return param.abs().mean().item()

    assert (first_step(False), first_step(True)) == pytest.approx((0.01, 0.02), rel=0.01)

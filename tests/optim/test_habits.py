"""What people do in torch loops works, or is refused by name."""

import copy

import pytest
import torch

from eftdist.exchange import ShardedOptimizer
from eftdist.optim import EFToM, RuleOptimizer
from tests.harness import on_ranks


def network(seed=0, dtype=torch.float32):
    torch.manual_seed(seed)
    return torch.nn.Linear(5, 3, dtype=dtype)


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.ones(5, dtype=model.weight.dtype)).square().sum().backward()
    optimizer.step()
    return model.weight.detach().clone()


@pytest.mark.parametrize(("exchange", "dtype"), [("onebit", torch.float32), ("dense", torch.bfloat16)])
def test_weights_loaded_after_the_optimizer_was_made_stay(exchange, dtype):
    early, late = network(1, dtype), network(0, dtype)
    optimizers = [ShardedOptimizer(model.parameters(), exchange=exchange) for model in (early, late)]
    late.load_state_dict(early.state_dict())
    assert torch.equal(step(late, optimizers[1]), step(early, optimizers[0]))


def test_a_resume_is_exact_when_the_model_is_loaded_last():
    model, other = network(), network(1)
    optimizer, resumed = (ShardedOptimizer(each.parameters(), exchange="onebit") for each in (model, other))
    step(model, optimizer)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    other.load_state_dict(model.state_dict())
    assert torch.equal(step(other, resumed), step(model, optimizer))


def abandoning(rank, size, exchange):
    model = network()
    optimizer, before = ShardedOptimizer(model.parameters(), exchange=exchange), model.weight.detach().clone()
    with optimizer.overlap():
        model(torch.ones(5)).sum().backward()
    optimizer.step() if rank else optimizer.zero_grad()
    assert torch.equal(model.weight, before) and optimizer.skipped_steps == 1
    fresh = network()
    return torch.equal(step(model, optimizer), step(fresh, ShardedOptimizer(fresh.parameters(), exchange=exchange)))


@pytest.mark.parametrize("exchange", ["dense", "onebit"])
def test_a_step_that_one_rank_abandons_is_skipped_by_all(exchange):
    assert on_ranks(2, abandoning, exchange) == [True, True]


@pytest.mark.parametrize("kind", [EFToM, ShardedOptimizer])
def test_loss_scaling_gives_the_unscaled_step(kind):
    model, plain, scaler = network(), network(), torch.amp.GradScaler("cpu")
    optimizer = kind(model.parameters())
    scaler.scale(model(torch.ones(5)).square().sum()).backward()
    scaler.step(optimizer)
    torch.testing.assert_close(model.weight, step(plain, kind(plain.parameters())))


def test_loss_scaling_is_refused_where_the_buffer_holds_a_residual():
    model, scaler = network(), torch.amp.GradScaler("cpu")
    optimizer = ShardedOptimizer(model.parameters(), exchange="onebit")
    scaler.scale(model(torch.ones(5)).sum()).backward()
    with pytest.raises(RuntimeError, match="loss scaling"):
        scaler.step(optimizer)


def test_deepcopy():
    model = network()
    optimizer = EFToM(model.parameters())
    step(model, optimizer)
    assert torch.equal(step(*copy.deepcopy((model, optimizer))), step(model, optimizer))
    with pytest.raises(TypeError, match=r"deepcopy or pickle its state_dict"):
        copy.deepcopy(ShardedOptimizer(model.parameters()))


@pytest.mark.parametrize("kind", [RuleOptimizer, ShardedOptimizer])
def test_one_cycle_moves_beta_as_it_moves_sgds_momentum(kind):
    results = []
    for make in (lambda params: kind(params, "sgdm", 0.1, weight_decay=0), lambda params: torch.optim.SGD(params, 0.1)):
        model = network()
        optimizer = make(model.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=10)
        for _ in range(9):
            weights = step(model, optimizer)
            scheduler.step()
        results.append(weights)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("kind", [RuleOptimizer, ShardedOptimizer])
def test_a_torch_optimizer_is_not_a_rule(kind):
    with pytest.raises(TypeError, match="AdamW is not a rule"):
        kind(network().parameters(), torch.optim.AdamW, 0.1)

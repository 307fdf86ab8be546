"""The outer loop for anyone's training loop and optimizer."""

import math
import os
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from eftdist.errors import BadInput, Failure
from eftdist.optim.fusion import can_compile
from eftdist.parallel.dense import Dense
from eftdist.parallel.flat import align_replicas
from eftdist.parallel.groups import Group, Meter
from eftdist.parallel.modules import find_models, named_buffers, named_parameters
from eftdist.parallel.offload import Offload
from eftdist.parallel.sharded import FUSE_FROM, ShardedOptimizer
from eftdist.rounds import buffers
from eftdist.rounds.arithmetic import outer_lr_with_momentum
from eftdist.rounds.gloo_link import GlooLink
from eftdist.rounds.link import Link
from eftdist.rounds.messages import Decision, Status
from eftdist.rounds.net.invite import Invite
from eftdist.rounds.node import Node
from eftdist.rounds.schedule import FRAGMENTS, SYNC_EVERY
from eftdist.rounds.script_node import ScriptNode
from eftdist.rounds.state import OuterState
from eftdist.rounds.turns import Turns
from eftdist.rounds.weights import FsdpWeights, LocalWeights, PlainWeights, ShardedWeights, fsdp_group, is_sharded


def _find_leaders(hosts: Group, node_ranks: list[int]) -> list[int]:
    """Returns each node's first rank."""
    is_leader = torch.zeros(max(hosts.ranks) + 1, dtype=torch.int32)
    is_leader[node_ranks[0]] = 1
    return hosts.all_reduce(is_leader).nonzero().flatten().tolist()


def _check_settings(sync_every: int | None, lr: float | None, beta: float, steps: int | None) -> None:
    for name, count in (("sync_every", sync_every), ("steps", steps)):
        if count is not None and (not isinstance(count, int) or count < 1):
            raise ValueError(f"{name} must be a whole number of steps from 1, not {count}")
    if not ((lr is None or 0 < lr < math.inf) and 0 <= beta < 1):
        raise ValueError(f"outer_lr must be above 0 and outer_beta in [0, 1), not {lr} and {beta}")


def _ddp_group(models: Sequence[nn.Module]) -> Any:
    return next((model.process_group for model in models if isinstance(model, DistributedDataParallel)), None)


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise ValueError(str(error)) from None
    except Failure as error:
        raise RuntimeError(str(error)) from None


class LocalSteps(torch.optim.Optimizer):
    """Wraps an optimizer, so that nodes train alone between turns. With an `invite`, this process and any ranks beside
    it are one node of a project. Without one, the nodes are ranks of one torch.distributed world, in place of DDP.
    docs/library.md describes the arguments.

    It shares the inner optimizer's parameter groups, state and hooks, and so does not call the base's constructor.
    """

    _step_supports_amp_scaling = True  # a step that a GradScaler skips must still count, or the nodes' turns would part

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        sync_every: int | None = None,
        outer_lr: float | None = None,
        outer_beta: float | None = None,
        *,
        offload: Offload = False,
        invite: str | os.PathLike[str] | None = None,
        steps: int | None = None,
        model: nn.Module | None = None,
    ) -> None:
        _check_settings(sync_every, outer_lr, outer_beta or 0.0, steps)
        self.optimizer, self._steps, self._outer = optimizer, steps, (sync_every, outer_lr, outer_beta or 0.0)
        with _plain_errors():
            self._invite = None if invite is None else Invite.read(os.fspath(invite))
        self._given = self._all_params()
        self._finds_model = model is None
        self._models = find_models(self._given) if model is None else [model]
        self._named = named_parameters(self._models, self._given)
        given = {id(param) for param in self._given}
        self._trained = [param for param in self._given if param.requires_grad]
        if invite is not None:  # a project's blocks must not depend on how a script groups its parameters
            self._trained = [param for param in self._named.values() if param.requires_grad and id(param) in given]
        if not self._trained:
            raise ValueError("no parameter requires a gradient")
        if any(param.is_complex() for param in self._trained):
            raise ValueError("LocalSteps needs real parameters. Store a complex one through torch.view_as_real.")
        self._frozen = [param for param in self._given if not param.requires_grad]

        self._has_started = self._was_restored = self._was_loaded_late = self._shows_shared = False
        for each in self._models:
            each.register_load_state_dict_post_hook(_LoadWatcher(self))
        self._make_node(offload)
        self._project: ScriptNode | None = None
        self._link = Link()
        if self._invite:
            self._project = ScriptNode(self._invite, self._state, self._node, lambda: named_buffers(self._models))
        else:
            self._open_gloo()

    def _all_params(self) -> list[Tensor]:
        return [param for group in self.optimizer.param_groups for param in group["params"]]

    def _make_node(self, offload: Offload) -> None:
        params, meter, device = self._trained, Meter(), self._trained[0].device
        node_ranks = [dist.get_rank() if dist.is_initialized() else 0]
        fuse = sum(param.numel() for param in params) >= FUSE_FROM and can_compile(device)
        self._ddp = _ddp_group(self._models)
        weights: LocalWeights = PlainWeights(params)
        if isinstance(self.optimizer, ShardedOptimizer):
            exchange = self.optimizer.sharded_state
            if not isinstance(exchange, Dense):
                raise ValueError('a node must exchange exactly: give ShardedOptimizer exchange="dense"')
            weights, fuse, group = ShardedWeights(exchange), exchange.fuse, exchange.grid.world
            meter, node_ranks, self._trained = group.meter, group.ranks, exchange.flat.params
        elif any(map(is_sharded, params)):
            group = Group(fsdp_group(params), device, meter)
            weights, node_ranks = FsdpWeights(params, group), group.ranks
        elif self._ddp or self._invite:
            group = Group(self._ddp, device, meter)
            weights, node_ranks = PlainWeights(params, group), group.ranks
        self._hosts = Group(
            dist.new_group(backend="gloo") if dist.is_initialized() else None, torch.device("cpu"), meter
        )
        if self._invite and len(node_ranks) != self._hosts.size:
            raise ValueError(
                "with an invite, all ranks form one node, so DDP, FSDP2 or ShardedOptimizer must span them all"
            )
        self._node = Node(self._hosts, node_ranks)
        self._state = OuterState(weights, fuse, self._outer[2] > 0, offload)

    def _open_gloo(self) -> None:
        sync_every, lr, beta = self._outer
        leaders = self._leaders = _find_leaders(self._hosts, self._node.ranks)
        if self._ddp and len(leaders) == 1 < self._hosts.size:
            self._refuse_ddp()
        self._turns = Turns(
            self._state, self._node, leaders.index(self._node.ranks[0]), FRAGMENTS, sync_every or SYNC_EVERY
        )
        if beta and not lr:  # otherwise the rate follows the nodes
            lr = outer_lr_with_momentum(len(leaders))
        if self._node.leads:
            self._link = GlooLink(self._hosts, leaders, self._turns.rotation, self._turns.width, lr, beta)
        self._take_first_ranks_weights()

    def _refuse_ddp(self) -> NoReturn:
        raise ValueError(
            "DistributedDataParallel would send full gradients beside LocalSteps' messages. Leave it out, wrap each "
            "node's model in it first with that node's process_group, or give LocalSteps an invite."
        )

    def _take_first_ranks_weights(self) -> None:
        """As DDP does, starts every rank from rank 0's values, those of frozen parameters too."""
        weights = self._state.local
        if isinstance(weights, FsdpWeights):
            for param in self._given:
                whole = weights.gather(param)
                if align_replicas([whole], self._hosts):
                    weights.assign(param, whole.flatten())
        else:
            align_replicas([param.detach() for param in self._given], self._hosts)
        if isinstance(self.optimizer, ShardedOptimizer):
            self.optimizer.sharded_state.adopt(slice(0, len(weights.real)))
        self._state.adopt_local()

    def _start(self) -> bool:
        """Scripts load weights after they have made the optimizer, so the model's weights count only from its first
        use. Returns whether the project's weights have just replaced them."""
        if self._has_started:
            return False
        if self._finds_model and dist.is_initialized() and dist.get_world_size() > 1 and not self._ddp:
            self._check_late_wrapping()
        has_new_weights = False
        if not self._was_restored:
            self._take_first_ranks_weights()
        if self._project:
            with _plain_errors():
                has_new_weights = self._project.join(self._named, self._trained, self._steps, self._outer, self._reset)
            self._turns = self._project.turns
        self._has_started = True
        trained = {id(param) for param in self._trained}
        self._unshared = {name: x._version for name, x in self._named.items() if id(x) not in trained}
        return has_new_weights

    def _check_late_wrapping(self) -> None:
        is_in_ddp = _ddp_group(find_models(self._given)) is not None
        if is_in_ddp and not self._invite:
            self._refuse_ddp()
        if self._invite and not is_in_ddp and type(self._state.local) is PlainWeights:
            raise ValueError("with an invite, all ranks form one node. Wrap the model in DistributedDataParallel.")

    def _reset(self) -> None:
        if isinstance(self.optimizer, ShardedOptimizer):
            self.optimizer.reset()
        else:
            self.optimizer.state.clear()

    def _check_unchanged(self) -> None:
        if self._was_loaded_late:
            raise RuntimeError(
                "the model's weights were loaded after training began, and LocalSteps would send the difference as "
                "this node's work. Load them before the first step."
            )
        if any(param.requires_grad for param in self._frozen) or len(self._all_params()) != len(self._given):
            raise RuntimeError(
                "a parameter that was frozen or absent when LocalSteps was made now requires a gradient, and would "
                "differ between nodes. Unfreeze it before wrapping, and hold it still by a group with lr=0."
            )

    def _warn_of_unshared_changes(self) -> None:
        changed = [name for name, version in self._unshared.items() if self._named[name]._version != version]
        if changed and self._project and not isinstance(self._state.local, FsdpWeights):
            warnings.warn(
                f"`{changed[0]}` has changed, but is not this optimizer's, so it differs between nodes", stacklevel=2
            )

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.optimizer.param_groups = groups

    @property
    def state(self) -> Any:  # type: ignore[override]
        return self.optimizer.state

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        return self.optimizer.defaults

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_optimizer_") and name.endswith("_hooks"):
            return getattr(self.optimizer, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __getstate__(self) -> NoReturn:
        raise TypeError("a LocalSteps is bound to its model and nodes: deepcopy or pickle its state_dict()")

    def add_param_group(self, param_group: dict[str, Any]) -> NoReturn:
        raise RuntimeError("the messages are laid out once, so add every parameter group before making LocalSteps")

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._start()
        self.optimizer.zero_grad(set_to_none)

    def _step_inner(self, closure: Callable[[], Any] | None) -> Any:
        scaling: dict[str, Any] = {name: vars(self)[name] for name in ("grad_scale", "found_inf") if name in vars(self)}
        if scaling and getattr(self.optimizer, "_step_supports_amp_scaling", False):
            vars(self.optimizer).update(scaling)
            try:
                return self.optimizer.step()
            finally:
                for name in scaling:
                    delattr(self.optimizer, name)
        if scaling.get("found_inf"):
            return None
        if scaling.get("grad_scale") is not None:
            for param in self._trained:
                if param.grad is not None:
                    param.grad.div_(scaling["grad_scale"].to(param.device))
        return self.optimizer.step(closure) if closure else self.optimizer.step()

    def step(
        self, closure: Callable[[], Any] | None = None, *, tokens: float = 1, loss: Tensor | float | None = None
    ) -> Any:
        """Takes the optimizer's step, and a turn if one is due. Nodes count in the mean by their `tokens`. A project
        shows `loss`, or else what the closure returns."""
        if self._start() and not closure:  # the gradients are those of weights that have just been replaced
            return None
        self._check_unchanged()
        result = self._step_inner(closure)
        self.count_step(tokens, result if loss is None else loss)
        return result

    def count_step(self, tokens: float, loss: Tensor | float | None) -> None:
        """Does what `step` does after the inner optimizer's step, for a trainer that takes that step itself."""
        self._start()
        self._check_unchanged()
        if not 0 <= tokens < math.inf:
            raise ValueError(f"tokens must be 0 or more, not {tokens}")
        if self._project:
            was_done = self._project.done
            with _plain_errors():
                self._project.after_step(
                    None if loss is None else torch.as_tensor(loss).detach().float().mean(), float(tokens)
                )
            if self._project.done and not was_done:
                self._warn_of_unshared_changes()
        else:
            self._turns.count_step(float(tokens))
            self._sync(final=False)

    def _sync(self, final: bool) -> None:
        while isinstance(decision := self._turns.sync(self._link, Status, final=final), Decision):
            for node, why in decision.rejected.items():
                warnings.warn(f"node {node}'s message was dropped: {why}", stacklevel=4)

    @property
    def progress(self) -> float:
        """The share of `steps` that all nodes together have taken, from 0 to 1."""
        self._start()
        if self._project:
            return self._turns.steps / self._project.last_step
        if not self._steps:
            raise RuntimeError("`progress` and `done` need a length: give LocalSteps `steps`")
        return min(1.0, self._turns.steps * len(self._leaders) / self._steps)

    @property
    def own_seed(self) -> int:
        """A seed for the order of the data. It differs between nodes, and each time that a node joins a project."""
        self._start()
        return self._turns.index

    @property
    def done(self) -> bool:
        self._start()
        return self._project.done if self._project else self.progress == 1

    def finish(self) -> None:
        """Hands in all of this node's work, and leaves the shared weights and buffers in the model."""
        self._start()
        self._check_unchanged()
        if self._project:
            with _plain_errors():
                self._project.finish()
            return
        self._sync(final=True)
        self._turns.open_again()
        own = named_buffers(self._models)
        if own and self._hosts.size > 1:
            by_rank: list[Any] = [None] * self._hosts.size
            dist.all_gather_object(by_rank, buffers.packed(own), self._hosts.process_group)
            buffers.assign(own, buffers.mean_of(by_rank))

    @contextmanager
    def shared_weights(self) -> Iterator[None]:
        """Within this context the model holds the weights that all nodes share, to validate or export."""
        self._start()
        with self._state.showing_shared():
            self._shows_shared = True
            try:
                yield
            finally:
                self._shows_shared = False

    @property
    def bytes_sent(self) -> int:
        """The bytes that this rank has sent to other nodes so far."""
        if self._project:
            return self._project.bytes_sent
        return sum(count for rank, count in self._hosts.meter.bytes_to.items() if rank not in self._node.ranks)

    def state_dict(self) -> dict[str, Any]:
        """Returns this rank's state. Without an invite that has its node's own weights, and every rank saves its own,
        at the same step. A project keeps the weights itself."""
        if self._project:
            return {"optimizer": self.optimizer.state_dict()}
        if not self._has_started and not self._was_restored:
            self._state.adopt_local()
        return {"optimizer": self.optimizer.state_dict(), "rounds": self._turns.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any] | Sequence[dict[str, Any]]) -> None:
        """Call it before the first step. Without an invite it restores the model's parameters too. If a node's number
        of ranks has changed, give a list of the states of all the ranks that it had."""
        if not self._project and self._turns.steps:
            raise RuntimeError("messages may be under way: load the state into a new LocalSteps, before its first step")
        saved = [state_dict] if isinstance(state_dict, dict) else state_dict
        if "optimizer" not in saved[0]:  # the script saved it before it had LocalSteps
            self.optimizer.load_state_dict(state_dict)  # type: ignore[arg-type]
            return
        states: Any = [each["optimizer"] for each in saved]
        self.optimizer.load_state_dict(states if len(states) > 1 else states[0])
        if not self._project and "rounds" in saved[0]:
            self._turns.load_state_dict([each["rounds"] for each in saved])
            self._was_restored = self._turns.steps > 0


class _LoadWatcher:
    """Hears of `model.load_state_dict`. A copy or a pickle of the model takes no LocalSteps along."""

    def __init__(self, owner: LocalSteps | None = None) -> None:
        self._owner = weakref.ref(owner) if owner else lambda: None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _LoadWatcher, ()

    def __call__(self, *arguments: Any) -> None:
        owner = self._owner()
        if not owner or not owner._has_started or owner._shows_shared:
            return
        if owner._project and owner._project.done:
            return
        if not owner._project and not owner._turns.steps:
            owner._has_started = False  # the weights are taken again at the next use
        else:
            owner._was_loaded_late = True

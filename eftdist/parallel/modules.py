"""Finds the model behind an optimizer, which is given only parameters. Its buffers and its names are needed too."""

import gc
from collections.abc import Iterable, Sequence

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")  # attributes under which torch keeps a module that it wraps


def find_models(params: Sequence[Tensor]) -> list[nn.Module]:
    """Returns the outermost modules that hold any of these parameters, in the order of their first ones."""
    places = {id(param): place for place, param in enumerate(params)}
    modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module) and "_modules" in vars(each)]
    inner = {id(child) for module in modules for child in module._modules.values()}
    found = []
    for module in (module for module in modules if id(module) not in inner):
        held = {places[id(param)] for param in module.parameters() if id(param) in places}
        if held:
            found.append((min(held), -len(held), not isinstance(module, DistributedDataParallel), held, module))
    models, covered = [], set[int]()
    for *_, held, module in sorted(found, key=lambda entry: entry[:3]):
        if not held <= covered:  # a slice of a Sequential is a module of its own, and no model
            models.append(module)
            covered |= held
    return models


def _named(models: Sequence[nn.Module], kind: str) -> dict[str, Tensor]:
    found: dict[int, tuple[str, Tensor]] = {}
    for index, model in enumerate(models):
        while isinstance(model, DistributedDataParallel) or hasattr(model, "_orig_mod"):
            model = model.module if isinstance(model, DistributedDataParallel) else model._orig_mod  # type: ignore[assignment]
        for path, module in model.named_modules(prefix=str(index) if len(models) > 1 else ""):
            for name, tensor in getattr(module, kind).items():
                if tensor is not None and name not in module._non_persistent_buffers_set:
                    parts = [part for part in (*path.split("."), name) if part and part not in _WRAPPERS]
                    found.setdefault(id(tensor), (".".join(parts), tensor))
    return dict(found.values())


def named_parameters(models: Sequence[nn.Module], params: Iterable[Tensor]) -> dict[str, Tensor]:
    """Gives the models' parameters by their names in a state dict, and then those of `params` that no model holds."""
    named = _named(models, "_parameters")
    known = {id(param) for param in named.values()}
    return named | {f"parameter.{index}": param for index, param in enumerate(params) if id(param) not in known}


def named_buffers(models: Sequence[nn.Module]) -> dict[str, Tensor]:
    """Gives the buffers that a state dict holds."""
    return _named(models, "_buffers")

"""Reads users' config files, and those that ship in configs/."""

import functools
import json
from collections import Counter
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from eftdist.errors import BadInput, gist, unknown

MAX_CONFIG_BYTES = 2**20
_MAX_DEPTH = 8


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).most_common(1):
        if count > 1:
            raise ValueError(f"{key} is given twice")
    return dict(pairs)


class _Loader(yaml.BaseLoader):
    """Keeps every value as its text, for the setting's own parser. YAML would make 1e-3 a string, 010 eight, 4:00:00 a
    number and `no` false."""

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value.lower() in ("", "~", "null", "none") else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        _refuse_repeats([(key.value, None) for key, _ in node.value if isinstance(key.value, str)])
        return super().construct_mapping(node, deep)


def _check_size(value: Any, budget: list[int], depth: int = 0) -> None:
    """Aliases can make a small file stand for a huge value."""
    budget[0] -= 1
    if budget[0] < 0 or depth > _MAX_DEPTH:
        raise ValueError("the file is nested too deeply, or holds too many values")
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _check_size(item, budget, depth + 1)


def read_mapping(path: Path) -> dict[str, Any]:
    """Reads a YAML or JSON file of keys and values."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
        if len(content) > MAX_CONFIG_BYTES:
            raise ValueError(f"the file is larger than the limit of {MAX_CONFIG_BYTES:,} bytes")
        is_json = path.suffix.lower() == ".json"
        mapping = json.loads(content, object_pairs_hook=_refuse_repeats) if is_json else yaml.load(content, _Loader)
        _check_size(mapping, [MAX_CONFIG_BYTES])
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from error
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise BadInput(f"{path}: {gist(error)}") from error
    if not isinstance(mapping, dict):
        raise BadInput(f"{path} must hold lines of `key: value`")
    return mapping


def find_config(name: str, folder: str) -> Path:
    """`name` is a path, or the name of a built-in file in configs/`folder`."""
    if Path(name).exists() and not Path(name).is_dir():
        return Path(name)
    shipped = {path.stem: path for path in _configs(folder).glob("*.yaml")}
    if name.lower() not in shipped:
        if Path(name).suffix or "/" in name:
            raise BadInput(f"{name} is not a file")
        raise unknown("config file or recipe", name, sorted(shipped))
    return shipped[name.lower()]


def _configs(name: str) -> Path:
    return Path(str(resources.files("eftdist") / "configs" / name))


@functools.cache
def shipped(name: str) -> dict[str, Any]:
    return yaml.safe_load(_configs(name).read_bytes())

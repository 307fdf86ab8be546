"""A run's identity: the settings and fingerprints that decide its result, and so must not change when it resumes."""

from pathlib import Path
from typing import Any

from eftdist.errors import BadInput
from eftdist.run.config.rule_files import rule_name
from eftdist.run.config.settings import FIELDS, MATH, RULE, Settings, flag, names_where

Identity = dict[str, Any]


def identity_settings(settings: Settings) -> Identity:
    values = {name: getattr(settings, name) for name in names_where(MATH)}
    return values | {name: rule_name(values[name]) for name in names_where(RULE) if values[name]}


def by_content(name: str, content: str) -> dict[str, str]:
    """Makes the entry for a file or corpus. Its path may differ between nodes and over time, and the same path may
    come to hold something else, so only the fingerprint is compared."""
    return {"name": name, "content": content}


def differences(first: Identity, second: Identity) -> list[tuple[str, str, str]]:
    """Lists what differs between two identities, each with its name for the user and both values."""
    found = []
    for name in (name for name in first if name in second):
        one, other = first[name], second[name]
        if isinstance(one, dict) and isinstance(other, dict) and "content" in one:
            if one["content"] != other["content"]:
                old, new = (f"{each['name']} ({each['content']})" for each in (one, other))
                found.append((f"the {name.replace('_', ' ')}", old, new))
        elif one != other:
            found.append((flag(name) if name in FIELDS else f"the {name}", str(one), str(other)))
    return found


def check_unchanged(before: Identity, now: Identity, folder: Path) -> None:
    if changes := [f"{name} was {old} and is now {new}" for name, old, new in differences(before, now)]:
        raise BadInput(
            f"cannot resume {folder} with settings that change its result: {'; '.join(changes)}. "
            "To continue with new settings, use --branch-from and another --out or, in a project, `eftdist change`."
        )

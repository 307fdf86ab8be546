"""Quantities as people type them, and as they like to read them. A parser raises ValueError with what it expected."""

import math
import re
from decimal import Decimal
from typing import NamedTuple

_NUMBER = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,3})?"
_COUNT_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def _tidy(value: object) -> str:
    return str(value).strip().lower().replace("_", "")


def parse_number(value: object) -> float:
    if not re.fullmatch(_NUMBER, _tidy(value)) or not math.isfinite(float(_tidy(value))):
        raise ValueError("a number such as 0.002 or 2e-3")
    return float(_tidy(value))


def parse_count(value: object) -> int:
    match = re.fullmatch(rf"({_NUMBER}) ?([kmbgt]?)", _tidy(value))
    # 30.000 is thirty to some and thirty thousand to others.
    if match and not re.fullmatch(r"\d+\.000", _tidy(value)):
        count = Decimal(match[1]) * _COUNT_SUFFIXES[match[2]]
        if count == count.to_integral_value() and abs(count) < 2**63:
            return int(count)
    raise ValueError("a whole number such as 30000, 30_000 or 30k")


def parse_bytes(value: object) -> int:
    found = re.fullmatch(r"([\d.]+)([kmgt])(i?)b?", _tidy(value).replace(" ", ""))
    if not found:
        raise ValueError("a size, such as 20GB")
    return round(parse_number(found[1]) * (1024 if found[3] else 1000) ** ("kmgt".index(found[2]) + 1))


def parse_switch(value: object) -> bool:
    words = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
    if _tidy(value) not in words:
        raise ValueError("true or false")
    return words[_tidy(value)]


def parse_duration(value: object) -> float:
    """Gives seconds. A bare number is refused: Slurm would take it for minutes, and most programs for seconds."""
    text = _tidy(value).replace(" ", "")
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", text):
        return float(sum(int(part or 0) * _SECONDS[unit] for part, unit in zip(clock.groups(), "dhms", strict=True)))
    term = r"(\d+(?:\.\d+)?)(min|[smhd])"
    if not re.fullmatch(f"(?:{term})+", text):
        raise ValueError("a duration such as 90s, 30m, 4h, 1h30m or 04:00:00")
    return sum(float(amount) * _SECONDS[unit] for amount, unit in re.findall(term, text))


def parse_hours(value: object) -> tuple[int, int]:
    """Gives the start and the end of a daily span, as minutes after midnight."""
    clock = r"([01]?\d|2[0-3]|24(?![:.](?!00)))(?:[:.]([0-5]\d))?"
    if not (match := re.fullmatch(rf"{clock} *[-–] *{clock}", _tidy(value))):
        raise ValueError("a span on the 24-hour clock, such as 22:00-08:00")
    start, end = ((60 * int(match[at]) + int(match[at + 1] or 0)) % 1440 for at in (1, 3))
    if start == end:
        raise ValueError("a span that ends at another time of day than it starts")
    return start, end


def parse_bit_rate(value: object) -> float:
    """Gives bits a second."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmg])(?:bit|bit/s|bps)", _tidy(value))
    if not match or not float(match[1]):
        raise ValueError("a rate such as 100mbit or 1gbit")
    return float(match[1]) * _COUNT_SUFFIXES[match[2]]


class LinkRates(NamedTuple):
    up: float  # bits a second
    down: float


def parse_link(value: object) -> LinkRates:
    """Reads one rate for both directions, or UP/DOWN."""
    rates = re.split(r"/(?=\s*\d)", str(value), maxsplit=1)  # a rate may itself end in /s
    try:
        return LinkRates(parse_bit_rate(rates[0]), parse_bit_rate(rates[-1]))
    except ValueError as error:
        raise ValueError(f"{error}, or up and down such as 20mbit/300mbit") from error


def _scaled(value: float, units: list[str]) -> str:
    power = 0
    while abs(value) >= 999.5 and power < len(units) - 1:
        value, power = value / 1000, power + 1
    return f"{value:.3g}{units[power]}"


def show_count(value: float) -> str:
    return _scaled(value, ["", "k", "M", "B", "T"])


def show_bytes(value: float) -> str:
    return _scaled(value, [" B", " kB", " MB", " GB", " TB"])


def show_bit_rate(value: float) -> str:
    return _scaled(value, [" bit/s", " kbit/s", " Mbit/s", " Gbit/s", " Tbit/s"])


def show_duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.0f} s"


def show_waiting(share: float, node: int | None) -> str:
    """Gives the share of its time that a node waits, and for whom if that matters."""
    return f"{share:.0%}" + (f", for node {node}" if node is not None and share >= 0.02 else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: object, keep: str = "") -> str:
    """Escapes every unprintable character of `text`, except those in `keep`, and hides the secret of any invite."""
    text = re.sub(r"(?i)(eftdist:/*)[^\s@]{7,}@", r"\1SECRET@", str(text))
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def show_epochs(epochs: float | None) -> str:
    if epochs is None:
        return "not known"
    if epochs < 0.01:
        return "under 0.01"
    return f"{epochs:,.2f}".rstrip("0").rstrip(".")

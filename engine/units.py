"""Parsers for amounts of memory and durations, as users write them."""

import re

UNITS = {"b": 1} | {
    f"{prefix}{infix}b": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for infix, base in (("", 1000), ("i", 1024))
}
SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_bytes(amount: object) -> int:
    """Parse a whole number of bytes, or a number with a unit: 512MiB, 1.5 GiB, 24GB."""
    match = re.fullmatch(r"([0-9]{1,18})|([0-9]{1,18}(?:\.[0-9]+)?) ?([a-z]+)", str(amount).lower())
    if match and (unit := match[3] or "b") in UNITS:
        nbytes = int(match[1] or float(match[2]) * UNITS[unit])
        if nbytes >= (1 if match[3] else 1024):  # a bare 24 has lost its unit
            return nbytes
    raise ValueError("should be an amount of memory, such as 8GiB, 500MB or a number of bytes")


def parse_seconds(duration: object) -> float:
    """Parse a duration such as 5h30m, 90m, 1.5h or 45s into seconds."""
    part = r"([0-9]{1,9}(?:\.[0-9]+)?) ?([dhms]) ?"
    if re.fullmatch(f"(?:{part})+", text := str(duration).lower()):
        seconds = sum(float(number) * SECONDS[unit] for number, unit in re.findall(part, text))
        if 0 < seconds < 2**31:
            return seconds
    raise ValueError("should be a duration with units, such as 5h30m or 90s")

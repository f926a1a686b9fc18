"""How deep JSON from outside may be, so that recursive code can walk it."""

from typing import Any

MAX_NESTING = 64


def is_too_deep(data: Any) -> bool:
    level = [data] if isinstance(data, dict | list) else []
    for _ in range(MAX_NESTING):
        children = (
            c for each in level for c in (each.values() if isinstance(each, dict) else each)
        )
        if not (level := [child for child in children if isinstance(child, (dict, list))]):
            return False
    return True

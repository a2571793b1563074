"""The sets of inputs that a user names for Sobol' indices."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from herdjax.integration.spaces import Space


def named_groups(space: Space, groups: Any) -> list[tuple[int, ...]]:
    """The coordinates of each. A member is a column's name or position, or the name of an entry of the inputs' dict."""
    if not isinstance(groups, Mapping) or not groups:
        raise TypeError(f'groups must be a dict such as {{"soil": ["cohesion", "angle"]}}, not {groups!r}.')
    layout = space.layout
    known = {name: {column} for column, name in enumerate(layout.column_names)}
    for each in layout.inputs:
        for name in each.label, each.path[0]:
            known[name] = known.get(name, set()) | set(map(layout.column_names.index, each.column_names))
    found, taken = [], set[int]()
    for name, members in groups.items():
        members = [members] if isinstance(members, str | Integral) else list(members)
        if (strangers := [member for member in members if member not in known]) or not members:
            raise ValueError(f"Group {name!r} must list some of the inputs {list(known)}, not {strangers}.")
        columns = set[int]().union(*(known[member] for member in members))
        if columns & taken:
            raise ValueError(f"Group {name!r} shares an input with an earlier one. Ask for them in separate calls.")
        touched, taken = [group for group in space.groups if columns & set(group.columns)], taken | columns
        if cut := [group.name for group in touched if not columns.issuperset(group.columns)]:
            raise ValueError(f"Group {name!r} has only part of {cut[0]!r}, whose inputs depend on each other.")
        found.append(tuple(coordinate for group in touched for coordinate in group.coordinates))
    return found

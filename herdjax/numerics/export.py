"""Lets `jax.export` serialise functions that take or return herdjax's results."""

from typing import Any

import jax


def register_for_export(examples: dict[str, Any]) -> None:
    """Register a pytree class, given one example of it for each value of its static fields. The names are stored."""
    structures: dict[str, Any] = {name: jax.tree.structure(example) for name, example in examples.items()}
    nodes = {name: structure.node_data() for name, structure in structures.items()}
    (kind,) = {kind for kind, _ in nodes.values()}
    names = {static: name for name, (_, static) in nodes.items()}
    jax.export.register_pytree_node_serialization(
        kind,
        serialized_name=f"herdjax.{kind.__name__}",
        serialize_auxdata=lambda static: names[static].encode(),
        deserialize_auxdata=lambda stored: nodes[bytes(stored).decode()][1],
    )

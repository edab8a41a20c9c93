"""Resolves the user's choice of what trains."""

import fnmatch
from collections.abc import Iterable, Mapping

from pumice.graph._ir import ModelError, require_known
from pumice.graph._load.roles import Kind, Role

Names = str | Iterable[str]


def select(
    patterns: Names, roles: Mapping[str, Role], origins: Mapping[str, str], to_train: bool
) -> set[str]:
    """The stored tensors that the names or patterns mean. An alias means its origin.

    A pattern chooses only weights to train, so that "encoder.*" leaves masks and scalars alone.
    """
    known = {name: name for name in roles} | dict(origins)
    chosen = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if pattern in known:
            role = roles[known[pattern]]
            if to_train and role.kind not in (Kind.WEIGHT, Kind.CONSTANT):
                raise ModelError(f"tensor {pattern!r} cannot train: {role.reason}")
            chosen.add(known[pattern])
            continue
        matches = {origin for name, origin in known.items() if fnmatch.fnmatchcase(name, pattern)}
        if not matches:
            require_known([pattern], known, "stored tensor")
        if to_train:
            matches = {name for name in matches if roles[name].kind is Kind.WEIGHT}
        if not matches:
            raise ModelError(f"{pattern!r} matches no weight; name a scalar or a mask in full")
        chosen |= matches
    return chosen

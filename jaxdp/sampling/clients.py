"""Whose rows are whose, and reading a few of each client's."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxdp.errors import InputError, require_count, require_positive, spelt
from jaxdp.sampling.rows import gather


class Clients:
    """Rows grouped by their user. It keeps an index, and no copy of the data.

    Args:
        data: a pytree of arrays, with one row per example.
        users: each row's user.

    Example:
        >>> Clients(np.zeros(3), users=["b", "a", "b"]).sizes.tolist()
        [1, 2]
    """

    def __init__(self, data: Any, users: ArrayLike) -> None:
        self._data, users = jax.tree.map(np.asarray, data), np.asarray(users)
        shapes = {column.shape[:1] for column in jax.tree.leaves(self._data)}
        if shapes != {users.shape} or not users.size:
            raise InputError(
                f"users has shape {users.shape}. "
                "Give one user for each row of every array in the data."
            )
        _, owners, self.sizes = np.unique(users, return_inverse=True, return_counts=True)
        self._order, self._ends = np.argsort(owners, kind="stable"), np.cumsum(self.sizes)

    def __len__(self) -> int:
        return len(self.sizes)

    def example(self) -> Any:
        return jax.tree.map(lambda column: column[0], self._data)

    def rows(self, client: int) -> np.ndarray:
        return self._order[self._ends[client] - self.sizes[client] : self._ends[client]]

    def draw(self, client: int, size: int, random: np.random.Generator) -> np.ndarray:
        """`size` of a client's rows, without replacement, or all of them."""
        rows = self.rows(client)
        return rows if len(rows) <= size else random.choice(rows, size, replace=False)

    def read(self, groups: Sequence[np.ndarray], shape: tuple[int, ...]) -> tuple[Any, np.ndarray]:
        """A batch of `shape` with a group of rows along each last axis, and its mask.

        A group is padded with its own first row. Zeros could make the loss NaN, and cost the user
        its whole update.
        """
        sizes = np.zeros((*shape[:-1], 1), int)
        sizes.flat[: len(groups)] = [len(rows) for rows in groups]
        indices, mask = np.full(shape, groups[0][0]), np.arange(shape[-1]) < sizes
        indices[mask] = np.concatenate(groups)
        indices = np.where(mask, indices, indices[..., :1])
        return jax.tree.map(lambda column: gather(column, indices), self._data), mask


class UserSource:
    """For a `Plan` whose unit is a user: an "example" is a fresh draw of one user's rows, with
    their mask.
    """

    def __init__(
        self,
        clients: Clients,
        rows_per_user: int,
        random: np.random.Generator,
        with_ids: bool = False,
    ) -> None:
        self._clients = clients
        self._size = rows_per_user
        self._random = random
        self._with_ids = with_ids

    def __len__(self) -> int:
        return len(self._clients)

    def __getitem__(self, user: int) -> tuple[Any, Any]:
        example = self._clients.read(
            [self._clients.draw(user, self._size, self._random)], (self._size,)
        )
        return (example, np.int32(user)) if self._with_ids else example


def partition(
    labels: np.ndarray, num_clients: int, dirichlet: float | None, random: np.random.Generator
) -> np.ndarray:
    """A made-up user for each row, in groups of equal size.

    With `dirichlet`, each client has a taste in classes of that concentration (Hsu, Qi and Brown
    2019).
    """
    require_count(1, num_clients=num_clients)
    if num_clients > len(labels):
        raise InputError(
            f"{spelt('num_clients')}={num_clients} exceeds the {len(labels):,} rows. "
            f"Use at most {len(labels)}."
        )
    users = np.arange(len(labels)) % num_clients
    if dirichlet is None:
        return random.permutation(users)
    _check_skew(labels, dirichlet)
    # Each place wishes for a class. Lined up by wish, the places take the rows lined up by class.
    shares = np.unique(labels, return_counts=True)[1] / len(labels)
    sizes, classes = np.bincount(users), np.arange(len(shares))
    wishes = [
        random.choice(classes, size, p=random.dirichlet(dirichlet * len(shares) * shares))
        for size in sizes
    ]
    places = np.repeat(np.arange(num_clients), sizes)[
        np.lexsort((random.random(len(labels)), np.concatenate(wishes)))
    ]
    users[np.lexsort((random.random(len(labels)), labels))] = places
    return users


def deal(
    labels: np.ndarray,
    num_classes: int,
    num_clients: int,
    dirichlet: float | None,
    random: np.random.Generator,
) -> np.ndarray:
    """As `partition`, but by a coin for each row, so that no row changes where another goes.

    Sizes vary, down to 0.
    """
    if dirichlet is None:
        return random.integers(num_clients, size=len(labels))
    _check_skew(labels, dirichlet)
    # The last column is for rows of no known class. The floor leaves no class without a taker.
    tastes = (
        np.pad(random.dirichlet(np.full(num_classes, dirichlet), num_clients), [(0, 0), (0, 1)])
        + 1e-12
    )
    coins, users = random.random(len(labels)), np.zeros(len(labels), int)
    for label in np.unique(labels):
        ends, rows = tastes[:, label].cumsum(), labels == label
        users[rows] = np.searchsorted(ends[:-1], coins[rows] * ends[-1], "right")
    return users


def _check_skew(labels: np.ndarray, dirichlet: float) -> None:
    require_positive(dirichlet=dirichlet)
    if labels.ndim != 1 or labels.dtype.kind == "f":
        raise InputError(
            f"{spelt('dirichlet')}={dirichlet} skews classes, and this data has none. "
            f"Drop it, or give {spelt('users')}=NAME."
        )

"""Who the clients of a federated run are, and so whom its guarantee hides."""

import dataclasses

import numpy as np

from jaxdp.accounting.guarantee import Guarantee
from jaxdp.data.dataset import Dataset, Split
from jaxdp.errors import InputError, require_count
from jaxdp.federated.protections.protection import CLIENT_COUNT, Protection
from jaxdp.federated.settings import Federation
from jaxdp.sampling.clients import Clients, deal, partition
from jaxdp.training.census import NoisyCensus
from jaxdp.transforms.keys import Key, Stream, host_generator


@dataclasses.dataclass(frozen=True)
class Population:
    clients: Clients
    count: int  # what settings may follow, and what may be published
    is_count_noisy: bool = False
    is_dealt: bool = False  # by a coin for each row, so that ε can be for one row
    is_skewed: bool = False


def make_census(
    federation: Federation, has_users: bool, key: Key | None, holds_out_public_rows: bool = False
) -> NoisyCensus:
    """Its unit is a user if the data has any, and otherwise a row.

    Either way it holds the guarantee's unit.
    """
    # Turns need the number of real clients, and a client's own DP-SGD needs its number of rows.
    protection = federation.build_protection()
    takes_turns = not protection.trusts_server or federation.sampling == "shuffle"
    is_count_public = takes_turns if has_users else protection.protects_examples
    return NoisyCensus(
        federation.target_epsilon, federation.delta, key, is_count_public, holds_out_public_rows
    )


def make_clients(
    dataset: Dataset, num_clients: int | None, dirichlet: float | None, seed: Key | None
) -> Population:
    """Finds the clients of a `FederatedRun`: the data's own users, or else made-up ones.

    Args:
        dataset: the data.
        num_clients: how many to make up. None gives a quarter of the rows, up to 1,000.
        dirichlet: the concentration that skews each client's classes, or None for no skew.
        seed: for a repeatable deal.

    Returns:
        The `clients`, and the `count` of them that may be published.

    Example:
        >>> make_clients(jaxdp.data.load("digits"), 10, None, seed=0).count
        10
    """
    if dataset.users is not None:
        return Population(
            Clients(dataset.train, dataset.users), dataset.count, dataset.is_count_noisy
        )
    count = min(max(dataset.count // 4, 1), 1000) if num_clients is None else num_clients
    labels = dataset.train.labels
    random = host_generator(seed, Stream.USERS)
    is_skewed = dirichlet is not None
    if not dataset.is_count_noisy:
        # The shares have set sizes, so one row's label moves other rows.
        if is_skewed and dataset.census:
            raise InputError(
                f"--dirichlet={dirichlet} deals rows by their labels, which ε would not cover "
                "under local_example. "
                "Drop it, or compare without publishing a model, as with "
                "--protection=none,local_example."
            )
        clients = Clients(dataset.train, partition(labels, count, dirichlet, random))
        return Population(clients, count, is_skewed=is_skewed)
    require_count(1, num_clients=count)
    # A client for each row is no mistake, though a noisy count may fall short of it.
    if count > 2 * dataset.count:
        raise InputError(
            f"--num_clients={count} exceeds the rows, about {dataset.count:,}. "
            f"Use at most {dataset.count}."
        )
    owners = deal(labels, dataset.num_classes, count, dirichlet, random)
    # A client that is dealt nothing must still take its turns and add its noise, so it holds a
    # blank.
    idle = np.setdiff1d(np.arange(count), owners)
    clients = Clients(_with_blanks(dataset, len(idle)), np.concatenate([owners, idle]))
    return Population(clients, count, is_dealt=True, is_skewed=is_skewed)


def _with_blanks(dataset: Dataset, count: int) -> Split:
    if not count:
        return dataset.train
    inputs, labels = (
        np.concatenate([column, np.full((count, *column.shape[1:]), blank, column.dtype)])
        for column, blank in zip(dataset.train, (0, dataset.task.blank), strict=True)
    )
    return Split(inputs, labels)


def in_words(
    guarantee: Guarantee, protection: Protection, dataset: Dataset, population: Population
) -> Guarantee:
    """A whole run's guarantee, with its unit and all that it leaves out."""
    unit = guarantee.unit
    left_out = [item for item in guarantee.not_covered if item != CLIENT_COUNT]
    left_out[:0] = [
        *dataset.outline().treated_as_public,
        *dataset.not_covered(bool(guarantee.evaluation_noise)),
    ]
    # One more row or user can then move another across the split.
    if dataset.is_split_off and dataset.census is None:
        left_out.append("which rows are held out")
    if dataset.users is None and unit == "user":
        unit = "made-up user"
        left_out.append("any real person or row, since the users are made up")
    elif population.is_skewed and not population.is_dealt:
        left_out.append("the examples' labels, by which they were dealt to the clients")
    if not protection.trusts_server and (guarantee.facts or guarantee.evaluation_noise):
        left_out.append(
            "whoever reads the files and measures the model, which is done in one place"
        )
    return dataclasses.replace(guarantee, unit=unit, not_covered=tuple(dict.fromkeys(left_out)))

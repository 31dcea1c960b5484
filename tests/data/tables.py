"""A small table, and ways to write it."""

import csv
from pathlib import Path

import numpy as np

NAMES = ["age", "city", "income", "joined", "bought"]


def people(count=60, seed=0):
    random, cities = np.random.default_rng(seed), ["Köln", "New York", "Paris, TX"]
    rows = []
    for index in range(count):
        age, city, income = (
            int(random.integers(18, 90)),
            random.integers(3),
            random.integers(4000, 400_000) / 4,
        )
        joined = (
            f"20{random.integers(10, 24)}-{random.integers(1, 13):02}-{random.integers(1, 29):02}"
        )
        rows.append(
            [
                str(age),
                cities[city],
                str(income) * (index % 7 != 3),
                joined,
                "Yes" if city else "No",
            ]
        )
    return rows


def write(path, rows, names=NAMES, **dialect):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **{"lineterminator": "\n"} | dialect).writerows(
            [names, *rows] if names else rows
        )
    return str(path)


def prices(count, seed=0):
    """The price is linear in the size, far from 0, with a residual spread of 500."""
    random = np.random.default_rng(seed)
    sizes = random.uniform(20, 200, count)
    return np.c_[sizes, 100 * sizes + random.normal(-50_000, 500, count)].round(1).tolist()

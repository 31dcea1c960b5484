"""Fits a table's inputs to its rows: it drops identifiers, and finds the numbers' scales."""

import dataclasses
import math
import re
from collections.abc import Collection

import numpy as np

from jaxdp.data.census import Census
from jaxdp.data.identity import fold
from jaxdp.data.scales import (
    MOST_OWN_SCALES,
    POOLED_PRECISION,
    Scale,
    exact_scale,
    noisy_scales,
    precision_for,
)
from jaxdp.data.tables.digests import of_cells
from jaxdp.data.tables.encoding import is_wide
from jaxdp.data.tables.schema import Field, Schema
from jaxdp.data.tables.sheet import Sheet

SHARE = 0.5  # of the census's budget, where the table is large enough
_IDENTIFIERS_SHARE = 0.1  # of that
_IDENTIFIER = re.compile(
    r"(user|person|patient|customer|client|subject|participant|member|student|employee|account"
    r"|encounter|record|row)[ _-]?(id|name|no|nbr|num|number)|[ug]?u?id|mrn|ssn"
)
# Numbers under such a name are an identifier if they are rare, as those of `ward_id` are not.
_LIKE_AN_IDENTIFIER = re.compile(r"(?i:.*[ _.-](id|no|nbr|number|key))|.*[a-z](Id|ID|No|Number)")
# In an identifier, nearly all rows have a value that at most so many rows, and a hundredth, share.
_MOST_REPEATS, _NEARLY_ALL = 30, 0.9


def precisions(columns: int, for_votes: float) -> tuple[float, ...]:
    """What so many undeclared columns need of the census. A wide table can make do with less."""
    least = max(for_votes / math.sqrt(1 - SHARE), POOLED_PRECISION)
    own = max(precision_for(columns), least)
    return (own, least) if columns > MOST_OWN_SCALES else (own,)


def needs_scale(field: Field) -> bool:
    return field.kind in ("number", "date") and not field.bounds


def may_be_identifier(name: str) -> bool:
    return bool(_IDENTIFIER.fullmatch(fold(name)) or _LIKE_AN_IDENTIFIER.fullmatch(name))


def without_named_identifiers(schema: Schema, declared: Collection[int]) -> Schema:
    """Only for names that are public."""
    named = [
        place
        for place, field in enumerate(schema.fields)
        if _IDENTIFIER.fullmatch(fold(field.name))
        or (field.kind != "number" and fold(field.name) in ("email", "e-mail"))
    ]
    return _ignoring(schema, set(named) - {*declared, schema.label})


def fitted_exactly(sheet: Sheet, schema: Schema, declared: Collection[int]) -> Schema:
    rows = np.arange(len(sheet.lines))
    candidates = _candidates(schema, declared, has_names=True)
    schema = _ignoring(schema, [n for n in candidates if _rarity(sheet, n, rows, len(rows)) > 0])
    return _with_scales(
        schema, {n: exact_scale(sheet.values(n, schema.fields[n].kind)) for n in _unscaled(schema)}
    )


def fitted_with_noise(
    sheet: Sheet,
    schema: Schema,
    declared: Collection[int],
    voters: np.ndarray,
    census: Census,
    is_pooled: bool,
    has_names: bool,
) -> Schema:
    """If `is_pooled`, all the numbers share one scale, as pixels and embeddings can.

    `has_names` says whether the columns' names are public.
    """
    if candidates := _candidates(schema, declared, has_names):
        rarities = np.array([_rarity(sheet, n, voters, census.count) for n in candidates])
        tally = census.tally(rarities, SHARE * _IDENTIFIERS_SHARE, math.sqrt(len(candidates)))
        # A column with hardly any values can fall on either side, and is of no use on either.
        schema = _ignoring(
            schema, np.compress(tally.counts > 2 * tally.stddev, candidates).tolist()
        )
    share, places = SHARE * (1 - _IDENTIFIERS_SHARE), _unscaled(schema)
    if is_pooled:
        numbers = [n for n in places if schema.fields[n].kind == "number"]
        places = numbers if is_wide(schema) else []
    columns = [sheet.values(n, schema.fields[n].kind)[voters] for n in places]
    if is_pooled and columns:
        scales = noisy_scales([np.stack(columns, axis=1)], census, share) * len(places)
    else:
        scales = noisy_scales(columns, census, share)
    return _with_scales(schema, dict(zip(places, scales, strict=True)))


def _candidates(schema: Schema, declared: Collection[int], has_names: bool) -> list[int]:
    def is_candidate(field: Field) -> bool:
        if field.kind == "number":
            return has_names and may_be_identifier(field.name)
        return field.kind == "category"

    fixed = {*declared, schema.label}
    return [n for n, field in enumerate(schema.fields) if n not in fixed and is_candidate(field)]


def _unscaled(schema: Schema) -> list[int]:
    return [n for n, field in enumerate(schema.fields) if needs_scale(field) and n != schema.label]


def _rarity(sheet: Sheet, place: int, rows: np.ndarray, count: int) -> float:
    """It is above 0 for an identifier. One more row moves it by less than 1."""
    column = sheet.columns[place]
    cells = of_cells(column)[rows[~column.is_missing[column.codes[rows]]]]
    repeats = np.unique(cells, return_counts=True)[1]
    most = min(_MOST_REPEATS, max(count // 100, 1))
    return float(np.minimum(repeats, most).sum() - _NEARLY_ALL * len(cells))


def _ignoring(schema: Schema, places: Collection[int]) -> Schema:
    fields = (Field(x.name, "ignore") if n in places else x for n, x in enumerate(schema.fields))
    return dataclasses.replace(schema, fields=tuple(fields))


def _with_scales(schema: Schema, scales: dict[int, Scale | None]) -> Schema:
    fields = (dataclasses.replace(x, scale=scales.get(n)) for n, x in enumerate(schema.fields))
    return dataclasses.replace(schema, fields=tuple(fields))

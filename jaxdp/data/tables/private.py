"""Settles how to read a private table, so that no one row changes how the others are read."""

import collections
import dataclasses
from typing import NamedTuple

import numpy as np

from jaxdp.data.census import Census, UnlearntError, number_units, reaches, speakers
from jaxdp.data.options import DataOptions
from jaxdp.data.tables import fitting, votes
from jaxdp.data.tables.cells import key_of
from jaxdp.data.tables.declared import Declared, draft, exact_kind, exact_schema, names_among
from jaxdp.data.tables.digests import copies, owners_of
from jaxdp.data.tables.groups import find_groups
from jaxdp.data.tables.schema import Field, Schema
from jaxdp.data.tables.sheet import Sheet
from jaxdp.errors import InputError

_USUAL_KEYS = 64  # a JSON table's budget is set before its keys are known
_FEW_HOLDERS = 5


class Settled(NamedTuple):
    sheet: Sheet
    test: Sheet | None
    schema: Schema
    declared: Declared
    units: np.ndarray
    groups: tuple[str, ...] | None


def hides_names(options: DataOptions, users: str | None, listed: list[Field]) -> bool:
    """Unless the user shows that the file has a header, its first line may be somebody's row."""
    return not (
        options.header is not None
        or names_among(options.label, users, options.group, *options.text_columns)
        or names_among(*(field.name for field in listed))
    )


def settle(
    sheet: Sheet,
    test: Sheet | None,
    options: DataOptions,
    users: str | None,
    listed: list[Field],
    census: Census,
) -> Settled:
    given = [
        options.label or "-1",
        *(name for name in (users, options.group) if name is not None),
        *options.text_columns,
        *(field.name for field in listed),
    ]
    if sheet.layout == "objects" and names_among(*given) != given:
        raise InputError(
            f"The fields of {sheet.path} have no fixed order. "
            "Give their names, and not their numbers."
        )
    declared = Declared.of(sheet, options, users, listed)
    units = _units(sheet, declared, options)
    for one in filter(None, (sheet, test)):
        _refuse_doubtful_rows(one, declared.label)
    _refuse_doubtful_columns(sheet, declared, units, hides_names(options, users, listed))
    try:
        return _by_votes(sheet, test, options, users, listed, census, units)
    except votes.NoVerdictError as error:
        cause = (
            f"{sheet.path} has too few {'users' if users else 'rows'}, at this ε, to learn "
            f"{error.fact} privately."
        )
        schema = exact_schema(sheet, declared, options.encoding)
        schema = fitting.without_named_identifiers(schema, declared.fields)
        schema = fitting.fitted_exactly(sheet, schema, declared.fields)
        caution = _telling_labels(sheet, schema, units)
        raise UnlearntError(cause, error.flag, draft(schema), caution) from error


def _telling_labels(sheet: Sheet, schema: Schema, units: np.ndarray) -> str:
    """A warning of the classes in a draft that only a few units hold."""
    column = sheet.columns[schema.label]
    keys = np.array([*map(key_of, column.cells.to_pylist())], object)[column.codes]
    holders = collections.Counter(key for key, _ in set(zip(keys, units.tolist(), strict=True)))
    rare = [name for name in schema.target.values or () if 0 < holders[key_of(name)] < _FEW_HOLDERS]
    named = ", ".join(repr(name[:40]) for name in rare[:5])
    if len(rare) > 5:
        named += " and others"
    return (
        f" Very few have the label {named}: listing it would publish that somebody does."
        if rare
        else ""
    )


def _by_votes(
    sheet: Sheet,
    test: Sheet | None,
    options: DataOptions,
    users: str | None,
    listed: list[Field],
    census: Census,
    units: np.ndarray,
) -> Settled:
    declared = Declared.of(sheet, options, users, listed)
    has_keys = sheet.layout == "objects"
    target = declared.fields.get(declared.label)
    needs_classes = target is None or (target.kind == "category" and not target.values)
    unknown = _USUAL_KEYS if has_keys else len(sheet.columns) - len(declared.fields)
    unscaled = sum(map(fitting.needs_scale, declared.fields.values()))
    needs_groups = declared.group is not None and declared.groups is None
    for_votes, finer = votes.precision(unknown, needs_classes or needs_groups), tuple[float, ...]()
    if options.encoding > 1 and unknown + unscaled:
        finer = fitting.precisions(unknown + unscaled, for_votes)
    census.open(int(units.max()) + 1, for_votes, finer)
    reached = [
        precision for precision in finer if reaches(census.count, census.stddev(1), precision)
    ]
    shares = votes.Shares.of(
        has_keys, unknown > 0, needs_classes, needs_groups, 1 - fitting.SHARE if reached else 1
    )
    voters = speakers(census, units)
    if has_keys:
        places = {*declared.fields, declared.label, declared.group}
        named = [title for place, title in enumerate(sheet.titles) if place in places]
        sheet = votes.with_common_keys(sheet, voters, named, census, shares.keys)
        declared = Declared.of(sheet, options, users, listed)
    ignored = {sheet.titles[place] for place in _ignored(declared)}
    tested = [(test, _test_voters(test, sheet, declared, options, census))] if test else []
    sheet, *tests = votes.with_notations(
        [(sheet, voters), *tested], ignored, census, shares.notation
    )

    label, fields = sheet.columns[declared.label], dict(declared.fields)
    undeclared = [n for n in range(len(sheet.columns)) if n not in fields and n != declared.label]
    columns = [sheet.columns[place] for place in undeclared]
    kinds, sizes = votes.vote_on_kinds(
        columns, None if target else label, voters, census, shares.kinds, options.encoding
    )
    fields |= {
        place: Field(sheet.titles[place], kind)
        for place, kind in zip(undeclared, kinds, strict=True)
    }
    if needs_classes:
        name = sheet.titles[declared.label]
        fields[declared.label] = votes.vote_on_label(
            name, label, sizes, voters, census, shares.classes
        )
    notes = tuple(
        f"Column '{fields[place].name}' has too few values to learn its type privately. "
        "--schema can give it."
        for place, column in zip(undeclared, columns, strict=True)
        if fields[place].kind == "category" != exact_kind(column, options.encoding)
    )
    has_commas = sheet.notation is not None and sheet.notation.mark == "comma"
    schema = Schema(
        tuple(fields[n] for n in sorted(fields)),
        declared.label,
        sheet.names is not None,
        has_commas,
        options.encoding,
        sheet.notation and sheet.notation.order,
    )
    has_names = not hides_names(options, users, listed)
    if options.encoding > 1 and has_names:
        schema = fitting.without_named_identifiers(schema, declared.fields)
    if reached:
        is_pooled = reached[0] != finer[0]
        schema = fitting.fitted_with_noise(
            sheet, schema, declared.fields, voters, census, is_pooled, has_names
        )
    elif finer and any(map(fitting.needs_scale, schema.inputs)):
        notes += (
            "There are too few rows to learn the numbers' scales privately, so values within a "
            'tenth of each other look alike. Give bounds with --schema, as {"age": [0, 120]}.',
        )
    groups = declared.groups
    if declared.group is not None and needs_groups:
        groups = find_groups(sheet, declared.group, voters, census, shares.groups)
    return Settled(
        dataclasses.replace(sheet, notes=sheet.notes + notes),
        next(iter(tests), None),
        schema,
        declared,
        units,
        groups,
    )


def _units(sheet: Sheet, declared: Declared, options: DataOptions) -> np.ndarray:
    if declared.owner is not None:
        return number_units(owners_of(sheet, declared.owner))
    if not options.drop_duplicates:
        return np.arange(len(sheet.lines))
    return number_units(
        copies(sheet, {sheet.titles[place] for place in _ignored(declared)}, declared.label)
    )


def _ignored(declared: Declared) -> list[int]:
    return [place for place, field in declared.fields.items() if field.kind == "ignore"]


def _test_voters(
    test: Sheet, sheet: Sheet, declared: Declared, options: DataOptions, census: Census
) -> np.ndarray:
    """A user with training rows has voted there already."""
    owner = None if declared.owner is None else test.place_of(sheet, declared.owner)
    label = test.place_of(sheet, declared.label) or 0  # a file without one is refused later
    voters = speakers(census, _units(test, Declared(label, owner, {}), options))
    if owner is None or declared.owner is None:
        return voters
    return voters[~np.isin(owners_of(test, owner)[voters], owners_of(sheet, declared.owner))]


def _refuse_doubtful_rows(sheet: Sheet, label: int) -> None:
    """The layout has no vote.

    Files whose layout a few rows could change are refused, so the rest are safe.
    """
    if sheet.rival_separator:
        raise InputError(
            f"{sheet.path} could also be split at each {sheet.rival_separator!r}. "
            "Put a line such as sep=, at its top, or complete its rows."
        )
    if sheet.padded_title and label == 0:  # a full row above it would make it a row
        raise InputError(
            f"{sheet.path}, line {sheet.padded_title}, could be a title or a row "
            "with only a label. "
            "Remove it, or move it below a full row."
        )


def _refuse_doubtful_columns(
    sheet: Sheet, declared: Declared, units: np.ndarray, hides_names: bool
) -> None:
    is_delimited = sheet.layout == "grid"
    # R leaves out the first name, and others the last.
    if is_delimited and sheet.names and not sheet.names[-1]:
        raise InputError(
            f"{sheet.path} has cells in a last column that its header does not name. "
            "Name or clear it."
        )
    if (
        hides_names
        and is_delimited
        and sheet.names
        and (sheet.is_shaped_by_header or sheet.names[0] == "Unnamed: 0")
    ):
        raise InputError(
            f"{sheet.path} seems to have a header, which settles how the other rows are read. "
            "Confirm it with --header, or with the label's name as --label=NAME."
        )
    # A blank column with no name is padding, and is dropped. So one cell in it must not keep it.
    last = len(sheet.columns) - 1
    droppable = (
        [last]
        if hides_names or not sheet.names
        else [n for n, name in enumerate(sheet.names) if not name]
    )
    for place in droppable if is_delimited else ():
        column = sheet.columns[place]
        filled = column.holds(".")
        if (
            place not in declared.fields
            and len(np.unique(units[filled[column.codes]])) < (units.max() + 1) / 2
        ):
            sheet.refuse(
                place,
                filled,
                "which is blank in most rows. Clear it, or give its type with --schema=FILE.",
            )

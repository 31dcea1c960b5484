"""A table's features fit its columns, whatever their scale, and leave out its identifiers."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from jaxdp.data import DataOptions, load
from jaxdp.data.scales import exact_scale, noisy_scales, standardised
from jaxdp.data.tables.cells import Column
from jaxdp.models.bins import Bins
from jaxdp.training.census import NoisyCensus
from tests.data.tables import write

ROWS = 10_000
NORMAL = np.random.default_rng(0).normal(size=ROWS)
LABELS = np.where(NORMAL > 0, "yes", "no")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def census_of(rows=ROWS):
    census = NoisyCensus(3, None, 0)
    census.open(rows, 500)
    return census


def loaded(columns, is_private, schema=None):
    rows = len(next(iter(columns.values())))
    path = write("a.csv", zip(*columns.values(), LABELS[:rows], strict=True), [*columns, "y"])
    Path("schema.json").write_text(json.dumps(schema or {}))
    census = NoisyCensus(3, None, 0) if is_private else None
    return load(path, DataOptions(label="y", schema="schema.json"), census=census)


def kinds_of(dataset):
    return {field.name: field.kind for field in dataset.table.schema.fields[:-1]}


@pytest.mark.parametrize(
    ("centre", "spread"),
    [(0, 1), (7.4, 0.05), (-40.7, 0.1), (1.7e9, 600), (51.5, 1e-4), (3e-7, 1e-8), (0, 1e15)],
)
def test_a_normal_columns_scale_is_its_mean_and_standard_deviation(centre, spread):
    values = centre + spread * NORMAL
    values[::3] = np.nan
    for found in exact_scale(values), *noisy_scales([values], census_of(), 0.45):
        assert found.unit is None
        assert found.centre == pytest.approx(centre, abs=0.3 * spread)
        assert found.spread == pytest.approx(spread, rel=0.3)


def test_skewed_amounts_are_put_on_a_logarithmic_scale():
    amounts = np.exp(5 + 2 * NORMAL)
    for found in exact_scale(amounts), *noisy_scales([amounts], census_of(), 0.45):
        assert stats.pearsonr(standardised(amounts, found), NORMAL).statistic > 0.99


def test_a_column_of_mostly_one_value_or_of_few_values_has_no_scale():
    gains, sparse = np.where(NORMAL > 1.5, 1000 * NORMAL, 0), np.where(NORMAL > 2.5, NORMAL, np.nan)
    assert noisy_scales([gains, gains + 40, sparse], census_of(), 0.45) == [None] * 3
    assert exact_scale(gains) is exact_scale(np.full(3, np.nan)) is None


def test_hundreds_of_columns_share_one_scale_where_the_rows_are_too_few_for_more():
    values = np.random.default_rng(0).normal(100, 10, (200, 3000)).round(1)
    dataset = loaded({f"x{n}": column for n, column in enumerate(values)}, True)
    assert len({field.scale for field in dataset.table.schema.inputs}) == 1
    assert abs(dataset.train.inputs.mean()) < 0.4
    assert 0.6 < dataset.train.inputs.std() < 1.5


def test_a_small_table_spends_nothing_on_scales_and_says_so():
    dataset = loaded({"x": NORMAL[:400].round(3)}, True, {"y": ["no", "yes"]})
    assert dataset.table.schema.inputs[0].scale is None
    assert "too few rows to learn the numbers' scales" in " ".join(dataset.notes)


@pytest.mark.parametrize("is_private", [False, True])
def test_each_kind_of_column_is_told_and_no_identifier_is_a_feature(is_private):
    random, rows = np.random.default_rng(1), np.arange(ROWS)
    columns = {
        "MRN": rows // 3,
        "patient_nbr": rows // 2,
        "visitNo": rows // 4,
        "clinic_id": rows % 7,
        "email": rows % 3 / 2,
        "ref": [f"K{n // 5}" for n in rows],
        "ward_id": [f"W{n % 9}" for n in rows],
        "code": [f"D{min(n, 900)}" for n in random.zipf(1.4, ROWS)],
        "student": random.choice(["yes", "no"], ROWS),
        "seen": [f"{n % 24}:{n % 60:02}" for n in rows],
        "month": [f"{2000 + n % 20}-{1 + n % 12:02}" for n in rows],
        "remark": [f"the patient said {n} things" for n in rows],
    }
    expected = (
        ["ignore"] * 3
        + ["number", "number", "ignore"]
        + ["category"] * 3
        + ["time", "date", "text"]
    )
    assert list(kinds_of(loaded(columns, is_private)).values()) == expected
    kept = kinds_of(loaded(columns, is_private, {"MRN": "number", "ref": "category"}))
    assert (kept["MRN"], kept["ref"]) == ("number", "category")


def test_times_of_day_are_read_alone_and_after_a_date():
    hours = {
        "14:30": 14.5,
        "2:30 PM": 14.5,
        "12:15 am": 0.25,
        "12:15:59 p.m.": 12.25,
        "2024-03-01T06:45:00+01:00": 6.75,
        "1/3/2024 23:00": 23,
        "2024-03-01": np.nan,
        "25:00": np.nan,
    }
    column = Column.of(list(hours))
    np.testing.assert_array_equal(column.hours()[column.codes], list(hours.values()))


def test_a_text_is_its_set_of_words():
    texts = ["no pain in the chest", "The chest: in PAIN, no!", "no pain in the knee", ""] * 25
    dataset = loaded({"remark": texts}, False)
    features = Bins(dataset.table.lengths, dataset.table.heights)(dataset.train.inputs)
    of_text = {
        texts[row]: np.asarray(x) for row, x in zip(dataset.row_numbers(), features, strict=True)
    }
    first, shuffled, other, blank = (of_text[text] for text in texts[:4])
    np.testing.assert_array_equal(first, shuffled)
    assert (np.count_nonzero(first), np.count_nonzero(first * other), blank.any()) == (5, 4, False)


@pytest.mark.parametrize("values", [["AA", "Aa", "aa"], ["None", "", "mild"]])
def test_spellings_that_are_merged_are_named_and_a_schema_keeps_them_apart(values):
    columns = {"x": values * 40}
    assert "are read as one" in " ".join(loaded(columns, False).notes)
    listed = loaded(columns, False, {"x": list(filter(None, values))})
    assert len(np.unique(listed.train.inputs)) == 3


def test_booleans_may_be_written_as_digits():
    first, second = (
        loaded({"x": cells * 50, "empty": [""] * 100}, False, {"x": "category"})
        for cells in (["True", "FALSE"], ["1", "0"])
    )
    for dataset in first, second:
        assert "'empty' has no values" in " ".join(dataset.notes)
    np.testing.assert_array_equal(*(np.unique(x.train.inputs, axis=0) for x in (first, second)))


def test_codes_that_are_one_number_are_named_and_a_schema_keeps_them_apart():
    columns = {"code": ["250", "250.00", "401.9"] * 40}
    assert "'250.00'" in " ".join(loaded(columns, False).notes)
    assert len(np.unique(loaded(columns, False, {"code": "category"}).train.inputs, axis=0)) == 3


@pytest.mark.parametrize("is_private", [False, True])
@pytest.mark.parametrize("code", [-999, 0, 9999])
def test_a_code_for_missing_values_does_not_set_the_scale(is_private, code):
    years, chances = (1990 + 10 * NORMAL).round(), np.random.default_rng(1).random(ROWS)
    scale = (
        loaded({"x": np.where(chances < 0.3, code, years)}, is_private).table.schema.fields[0].scale
    )
    assert abs(scale.centre - 1990) < 10
    assert 5 < scale.spread < 25
    assert 0.05 < (scale.blank - 1990) / (code - 1990) < 1.01
    notes = loaded({"x": np.where(chances < 0.6, code, years)}, is_private).notes
    assert f"Most of column 'x' is {code}" in " ".join(notes)


@pytest.mark.parametrize("quartiles", [(39.9, 40, 45), (0.99, 1, 3), (0, 1, 1.01)])
def test_a_count_with_one_usual_value_has_no_code_for_missing_values(quartiles):
    assert exact_scale(np.repeat(quartiles, [3, 4, 3])).blank is None

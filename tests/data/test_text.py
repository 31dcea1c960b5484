import json

import numpy as np
import pytest

import jaxdp
from jaxdp.data.lines import MOST_CHARACTERS
from jaxdp.data.options import DataOptions
from jaxdp.data.records import read_records
from jaxdp.data.sources import load
from jaxdp.models.tokenizer import BYTES

PAIRS = '{"prompt": "2+2?", "response": "4"}\n{"prompt": "é\u2028", "response": "1.50"}\n'


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_records(tmp_path / name, DataOptions(**options))


@pytest.mark.parametrize(
    "content",
    [
        PAIRS,
        "\ufeff" + PAIRS.replace("\n", "\r\n"),
        "\n \n" + PAIRS.replace("\n", " \n\n").rstrip(),
        PAIRS.replace("prompt", "Question ").replace("response", "ANSWER"),
        PAIRS.replace('"4"', "4").replace('"1.50"', "1.50").replace("{", '{"id": null, '),
    ],
)
def test_json_lines_as_people_save_them_give_the_same_records(tmp_path, content):
    assert read(tmp_path, "a.JSONL", content) == [("2+2?", "4"), ("é\u2028", "1.50")]


def test_a_text_record_is_a_line_or_a_paragraph(tmp_path):
    content = "\ufeffA:\r\none \r\n \r\n\r\nB:\rtwo"
    assert read(tmp_path, "a.txt", content) == ["A:", "one", "B:", "two"]
    assert read(tmp_path, "a.txt", content, records="paragraphs") == ["A:\none", "B:\ntwo"]
    assert read(tmp_path, "a.jsonl", PAIRS, response_field="Response") == ["4", "1.50"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "\n \n", "no records"),
        ("a.txt", "é".encode("cp1252"), "Save it as UTF-8"),
        ("a.txt", "abc".encode("utf-16-le"), "Save it as UTF-8"),
        ("a.txt", "x" * (MOST_CHARACTERS + 1), "line 1, has over"),
        ("a.jsonl", PAIRS + '{"prompt": "cut', "line 3, is not JSON"),
        (
            "a.jsonl",
            PAIRS + '{"prompt": "x", "response": null}',
            "line 3, needs one field 'response'",
        ),
        ("a.jsonl", '[{"text": "a"}]', "not an object"),
        ("a.jsonl", '{"text": "\\ud800"}', "surrogate"),
        ("a.jsonl", '{"body": "a"}', "response_field=NAME"),
        ("a.jsonl", '{"text": "a", "prompt": "b", "response": "c"}', "unclear"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(jaxdp.InputError, match=message):
        read(tmp_path, name, content)


def test_a_row_hides_its_prompt_and_padding_and_reports_a_cut():
    rows = BYTES.rows(["ab", ("a", "b"), "abcde", ("abcdef", "g")], 5)
    a, b, c, d, e, newline, end = *b"abcde\n", BYTES.end
    assert rows.inputs[:2].tolist() == [[end, a, b, end, end], [end, a, newline, b, end]]
    assert rows.labels.tolist() == [
        [a, b, end, -1, -1],
        [-1, -1, b, end, -1],
        [a, b, c, d, e],
        [-1] * 5,
    ]
    assert rows.truncated.tolist() == [False, False, True, True]


def test_one_more_record_anywhere_in_the_file_is_one_more_to_train_on(tmp_path):
    def trained_on(lines):
        (tmp_path / "a.txt").write_text("\n".join(lines))
        return {
            row.tobytes()
            for row in load(str(tmp_path / "a.txt"), None, lambda _: BYTES).train.labels
        }

    lines = [f"record {number}" for number in range(55)]
    whole = trained_on(lines)
    for place in range(55):
        fewer = trained_on(lines[:place] + lines[place + 1 :])
        assert (len(whole - fewer), len(fewer - whole)) == (1, 0)


def test_every_record_is_trained_on_or_held_out_and_keeps_its_number(tmp_path):
    (tmp_path / "train.jsonl").write_text(
        "".join(json.dumps({"text": chr(40 + i) * (i + 1)}) + "\n" for i in range(50))
    )
    dataset = load(str(tmp_path), DataOptions(max_length=30), lambda _: BYTES)
    assert sorted(np.concatenate([dataset.train.labels, dataset.held_out.labels])[:, 0]) == list(
        range(40, 90)
    )
    for part, size in (dataset, 45), (dataset.with_validation(5), 40):
        assert (part.train.labels[:, 0] - 40).tolist() == part.row_numbers().tolist()
        assert part.text.truncated.tolist() == (part.row_numbers() >= 29).tolist()
        assert len(part.train.labels) == size
    (tmp_path / "Test.jsonl").write_text('{"text": "x"}')
    assert len(load(str(tmp_path), None, lambda _: BYTES).train.labels) == 50

import json

import numpy as np
import pytest

import jaxdp
from jaxdp.data.options import DataOptions
from jaxdp.data.sources import load
from jaxdp.data.users import read_owned_records
from jaxdp.models.tokenizer import BYTES


def groups(path, users, **options):
    """Each training user's records."""
    dataset = load(str(path), DataOptions(**options), lambda _: BYTES, users)
    texts = np.array([BYTES.decode(row[row >= 0]) for row in dataset.train.labels])
    return {frozenset(texts[dataset.users == user].tolist()) for user in set(dataset.users)}


def test_a_play_and_a_table_of_it_give_the_same_users_however_names_are_typed(tmp_path):
    (tmp_path / "test.txt").write_text("x")
    (tmp_path / "a.txt").write_bytes(
        "\ufeffFirst "
        "Lord:\r\na\r\nb\r\n\r\n\r\nAll:\r\n\r\n7:\r\nc\r\n\r\nFIRST  LORD :\r\nd".encode()
    )
    rows = ("first lord", "a"), ("First Lord ", "b"), (7, "c"), ("FIRST LORD", "d")
    (tmp_path / "a.jsonl").write_text(
        "\n".join(json.dumps({"Who": who, "text": text}) for who, text in rows)
    )
    for name, users in ("a.txt", "speaker"), ("a.jsonl", "who"):
        assert groups(tmp_path / name, users, test_data=str(tmp_path / "test.txt")) == {
            frozenset("abd"),
            frozenset("c"),
        }


@pytest.mark.parametrize("kind", ["text", "strings", "bytes"])
def test_a_name_is_one_user_however_it_is_spelt(tmp_path, kind):
    names = ["Zo\u00eb Lee", "ZOE\u0308  LEE ", "zo\u00eb\u00a0lee", "Zoe Lee"]
    if kind == "text":
        (tmp_path / "a.jsonl").write_text(
            "\n".join(json.dumps({"who": name, "text": "x"}) for name in names)
        )
        _, users = read_owned_records(tmp_path / "a.jsonl", DataOptions(), "who")
    else:
        x, y, who = np.eye(4), np.arange(4), np.strings.encode(names) if kind == "bytes" else names
        np.savez(tmp_path / "a.npz", x_train=x, y_train=y, x_test=x, y_test=y, who=who)
        users = load(str(tmp_path / "a.npz"), users="who").users
    assert users[0] == users[1] == users[2] != users[3]


def test_one_more_user_in_the_file_is_one_more_to_train_on(tmp_path):
    def trained_on(absent):
        lines = [{"user": i % 25, "text": f"line {i}"} for i in range(90) if i % 25 != absent]
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, lines)))
        return groups(tmp_path / "a.jsonl", "user")

    whole = trained_on(None)
    assert len(whole) == 23
    assert all(trained_on(user) < whole and len(trained_on(user)) == 22 for user in range(25))
    dataset = load(str(tmp_path / "a.jsonl"), None, lambda _: BYTES, "user")
    assert len(set(dataset.with_validation(3).users)) == len(set(dataset.users)) - 3


def test_a_play_is_not_its_own_test_data(tmp_path):
    (tmp_path / "a.txt").write_text("A:\nhello\n\nB:\nthere")
    with pytest.raises(jaxdp.InputError, match="holds the training records"):
        groups(tmp_path / "a.txt", "speaker", test_data=str(tmp_path / "a.txt"))


@pytest.mark.parametrize(
    ("name", "content", "users", "message"),
    [
        ("a.txt", "A Play\n\nA:\nhello", "speaker", "starts 'A Play'"),
        ("a.txt", "A:\nhello", "name", "use --users=speaker"),
        ("a.txt", "A:\nhello\nagain", "speaker", "one user"),
        ("a.jsonl", '{"text": "a", "u": "b"}\n{"text": "a"}', "u", "line 2, needs one field 'u'"),
        ("a.jsonl", '{"text": "a", "u": " "}', "u", "empty user"),
    ],
)
def test_unclear_users_are_refused(tmp_path, name, content, users, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(jaxdp.InputError, match=message):
        groups(tmp_path / name, users)

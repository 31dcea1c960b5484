import json

import pytest

from jaxdp.cli.main import main

NAME = '<img src=x onerror="document.title=1">{{7*7}}.txt'


def test_each_protection_has_its_quality_epsilon_bytes_and_words(view, tmp_path):
    (tmp_path / NAME).write_text("".join(f"S{n}:\nw{n} and w{n + 1}\n\n" for n in range(8)))
    (tmp_path / "public.txt").write_text(" ".join(f"w{n} and" for n in range(9)))
    data = (
        f"--data={tmp_path / NAME}",
        f"--test_data={tmp_path / 'public.txt'}",
        "--users=speaker",
        "--max_length=4",
    )
    flags = (
        "--protection=none,local_user",
        "--rounds=1",
        "--cohort_size=8",
        "--epsilon=1",
        "--seed=0",
    )
    assert main(["federate", *data, *flags, f"--out={tmp_path / 'run'}"]) == 0
    page, runs = (
        view(tmp_path / "run/report.html"),
        json.loads((tmp_path / "run/result.json").read_text())["runs"],
    )

    def cells(section, row):
        return page.locator(f"#{section} tr").nth(row).locator("th, td").all_inner_texts()

    assert page.locator("h1").inner_text() == f"Federated training on {NAME}"
    assert "No guarantee covers this page" in page.get_by_role("note").inner_text()
    plain, private = (
        dict(zip(cells("comparison", 0), cells("comparison", row), strict=True)) for row in (1, 2)
    )
    assert (plain["ε"], private["Protection"], private["Unit"]) == ("none", "local_user", "user")
    assert runs[1]["privacy"]["epsilon"] <= float(private["ε"]) <= 1
    for shown, run in zip((plain, private), runs, strict=True):
        assert float(shown["Perplexity"]) == pytest.approx(run["test_perplexity"], rel=1e-3)
        assert shown["Bytes in a message"] == f"{run['traffic']['bytes_per_message']:,}"
    assert cells("words", 1) == ["none", *["100.0% (100.0%)"] * 3]
    assert not cells("words", 2)[1].startswith("100")
    assert "everyone, the server included" in page.locator("#guarantees").inner_text()

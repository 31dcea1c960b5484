"""`jaxdp train` on real tables, beside diffprivlib's logistic regression and scikit-learn's.

pip install pandas diffprivlib "scikit-learn<1.7"  # diffprivlib fails to import with later ones
apt-get install r-cran-{aer,cardata,ggplot2,kernlab,mlbench,modeldata,survival}
python experiments/real_tables.py --size=cpu --tables=report  # or --tables=development
"""

import contextlib
import io
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from absl import flags
from sklearn import compose, datasets, impute, linear_model, metrics, pipeline, preprocessing

import jaxdp
from common import experiment
from common.results import over_seeds
from common.tables import Row

TABLES = flags.DEFINE_enum(
    "tables", "report", ["report", "development"], "Defaults are chosen on development tables only."
)
SEEDS = {"smoke": 1, "cpu": 3, "paper": 20}
EPSILONS, TEST_SHARE = (1, 3), 0.2
FEW_ROWS = 1000  # at ε = 1, fewer may not show their types privately
PENALTIES, PEER_DRAWS = (0.001, 0.01, 0.1, 1), 5


class Source(NamedTuple):
    package: str  # of R
    name: str
    label: str
    dropped: tuple[str, ...] = ()  # what is known only once the label is


SOURCES = {
    "development": [
        Source("mlbench", "PimaIndiansDiabetes", "diabetes"),
        Source("carData", "Arrests", "released"),
        Source("mlbench", "Satellite", "classes"),
        Source("modeldata", "lending_club", "Class"),
        Source("AER", "SmokeBan", "smoker"),
    ],
    "report": [
        Source("AER", "HMDA", "deny"),
        Source("kernlab", "spam", "type"),
        Source("modeldata", "mlc_churn", "churn"),
        Source("survival", "flchain", "death", ("futime", "chapter")),
        Source("AER", "HealthInsurance", "insurance"),
        Source("mlbench", "LetterRecognition", "lettr"),
        Source("ggplot2", "diamonds", "cut"),
    ],
}


def tables() -> Iterator[tuple[str, pd.DataFrame, str]]:
    """Each with its name and its label's."""
    if TABLES.value == "report":
        yield "breast_cancer", datasets.load_breast_cancer(as_frame=True).frame, "target"
    for source in [] if experiment.is_smoke() else SOURCES[TABLES.value]:
        code = (
            f"data({source.name}, package='{source.package}');"
            f"write.csv({source.name}, row.names=FALSE)"
        )
        written = subprocess.run(["Rscript", "-e", code], capture_output=True, check=True).stdout
        frame = pd.read_csv(io.BytesIO(written)).drop(columns=list(source.dropped))
        yield source.name, frame, source.label


def figures(labels: pd.Series, classes: Any, chances: np.ndarray) -> dict[str, float]:
    """With several classes, the AUC is the mean of each one's against the rest."""
    is_own = labels.astype(str).to_numpy()[:, None] == np.array(classes, str)
    accuracy = is_own[np.arange(len(labels)), chances.argmax(axis=1)].mean()
    return {
        "auc": metrics.roc_auc_score(is_own, chances),
        "accuracy": accuracy,
        "overconfidence": chances.max(axis=1).mean() - accuracy,
    }


def ours(
    train: pd.DataFrame, test: pd.DataFrame, label: str, epsilon: float, seed: int
) -> dict[str, float]:
    """It is told the classes, as the others are, and on a small table the columns' types."""
    classes = ",".join(map(str, sorted(train[label].unique())))
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        for name, rows in ("train", train), ("test", test):
            rows.to_csv(Path(folder, f"{name}.csv"), index=False)
        data = [f"--data={folder}", f"--label={label}", f"--classes={classes}"]
        if len(train) < FEW_ROWS:
            numbers = train.drop(columns=label).select_dtypes("number")
            Path(folder, "schema.json").write_text(json.dumps(dict.fromkeys(numbers, "number")))
            data.append(f"--schema={folder}/schema.json")
        rest = f"--epsilon={epsilon}", f"--seed={seed}", f"--out={folder}/run"
        if status := jaxdp.main(["train", *data, *rest]):
            sys.exit(status)
        run = jaxdp.load_run(Path(folder, "run"))
        return figures(test[label], run.classes, run.predict_proba(test))


def encoder(scaler: Any) -> Any:
    numbers = pipeline.make_pipeline(impute.SimpleImputer(strategy="median"), scaler)
    return compose.make_column_transformer(
        (numbers, compose.make_column_selector(dtype_include="number")),
        remainder=preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    )


def plain(train: pd.DataFrame, test: pd.DataFrame, label: str) -> dict[str, float]:
    model = pipeline.make_pipeline(
        encoder(preprocessing.StandardScaler()), linear_model.LogisticRegression(max_iter=2000)
    ).fit(train.drop(columns=label), train[label])
    return figures(test[label], model.classes_, model.predict_proba(test.drop(columns=label)))


def peer(
    train: pd.DataFrame, test: pd.DataFrame, label: str, epsilon: float, seed: int
) -> dict[str, float]:
    """diffprivlib pays nothing for the true bounds and medians, or for its best penalty."""
    from diffprivlib.models import LogisticRegression

    encode = encoder(preprocessing.MinMaxScaler((-1, 1), clip=True))
    inputs = encode.fit_transform(train.drop(columns=label))
    test_inputs = encode.transform(test.drop(columns=label))
    norm = np.linalg.norm(inputs, axis=1).max()

    def draws(penalty: float) -> list[Any]:
        return [
            LogisticRegression(
                epsilon=epsilon, data_norm=norm, C=penalty, random_state=PEER_DRAWS * seed + draw
            ).fit(inputs, train[label])
            for draw in range(PEER_DRAWS)
        ]

    def mean(models: list[Any], rows: np.ndarray, labels: pd.Series) -> pd.Series:
        found = [figures(labels, one.classes_, one.predict_proba(rows)) for one in models]
        return pd.DataFrame(found).mean()

    best = max(map(draws, PENALTIES), key=lambda models: mean(models, inputs, train[label]).auc)
    return mean(best, test_inputs, test[label]).to_dict()


def run() -> Iterator[Row]:
    for name, frame, label in tables():
        for seed in range(SEEDS[experiment.SIZE.value]):
            test = frame.sample(frac=TEST_SHARE, random_state=seed)
            rows = frame.drop(test.index), test, label
            exact = plain(*rows)
            for epsilon in EPSILONS[-1:] if experiment.is_smoke() else EPSILONS:
                rival = {} if experiment.is_smoke() else peer(*rows, epsilon, seed)
                row = {"table": name, "rows": len(frame), "epsilon": epsilon}
                row |= ours(*rows, epsilon, seed)
                for who, found in ("diffprivlib", rival), ("no_privacy", exact):
                    row |= {f"{who}_{key}": found[key] for key in ("auc", "accuracy") if found}
                yield row


def main() -> None:
    rows = over_seeds(run(), "table", "rows", "epsilon")
    experiment.write(
        f"real_tables_{TABLES.value}", rows, panels="epsilon", labels=["table"], bars="auc"
    )


if __name__ == "__main__":
    experiment.start(main)

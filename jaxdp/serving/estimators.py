"""A classifier and a regressor for scikit-learn, which train on a table as `jaxdp train` does."""

import dataclasses
import numbers
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
from scipy import special
from sklearn import base
from sklearn.utils import Tags, validation

from jaxdp.accounting.guarantee import EVALUATION
from jaxdp.data.census import UnlearntError
from jaxdp.data.tables import frames
from jaxdp.data.tables.cells import Column
from jaxdp.data.tables.load import inputs_like
from jaxdp.data.tables.schema import Field, fields_of
from jaxdp.errors import InputError, require_count, require_positive
from jaxdp.serving.outputs import outputs_of
from jaxdp.training.job import Wrapper, prepare
from jaxdp.training.reading import make_census
from jaxdp.training.settings import Settings
from jaxdp.training.trainer import fit

# The estimator's own arguments give the first five. It publishes no metrics, and must add noise.
_FIXED_SETTINGS = {"epsilon", "delta", "model", "users", "private_evaluation", "noise_multiplier"}
_PUBLIC = "the columns' names and dtypes"


class _Unmeasured(Wrapper):
    reports_quality = False


class _Estimator(base.BaseEstimator):
    epsilon: float
    delta: float | None
    model: str
    schema: Mapping[str, Any] | None
    settings: Mapping[str, Any] | None
    random_state: int | None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "guarantee_")

    def _checked(self, X: Any, y: Any) -> tuple[Any, np.ndarray]:
        if hasattr(self, "guarantee_"):  # a fit that fails must not leave half of an older one
            del self.guarantee_
        X, y = validation.validate_data(self, _as_table(X), y, skip_check_array=True)
        y = validation.column_or_1d(y, warn=True)
        validation.check_consistent_length(X, y)
        return X, y

    def _train(
        self, X: Any, labels: Column, target: Field, users: Any, public: Sequence[str] = ()
    ) -> frames.Read:
        settings = self._settings(has_users=users is not None)
        if isinstance(users, str):
            raise InputError(f"users={users!r} is a name. Give each row's user, as X[{users!r}].")
        if users is not None:
            validation.check_consistent_length(X, users := validation.column_or_1d(users))
        census = make_census(settings, self.random_state)
        listed = fields_of({} if self.schema is None else dict(self.schema), "schema")
        try:
            read = frames.read(X, labels, target, users, listed, census)
        except UnlearntError as error:
            fix = 'schema={"ward": "category", ...}'
            if error.flag:
                fix = 'classes=[...], or classes="public" if all the labels are'
            raise InputError(f"{error.cause} Give {fix}.") from None
        job = prepare(
            settings, read.dataset, self.random_state, wrapper=_Unmeasured(), evaluations=1
        )
        outcome = fit(job)
        assert outcome.guarantee
        covered = [item for item in outcome.guarantee.not_covered if item != EVALUATION]
        # Only these are kept, so a pickle holds nothing that the guarantee does not cover.
        self._schema, self._names = read.schema, read.names
        self._model, self._params = outcome.model, jax.device_get(outcome.params)
        self.guarantee_ = dataclasses.replace(
            outcome.guarantee, not_covered=(*covered, _PUBLIC, *public)
        )
        for note in read.warnings:
            warnings.warn(f"Not private: {note}", stacklevel=3)
        return read

    def _settings(self, has_users: bool) -> Settings:
        given = dict(self.settings or {})
        if clash := given.keys() & _FIXED_SETTINGS:
            raise InputError(f"settings has {min(clash)}, which the estimator sets. Drop it.")
        if not isinstance(self.epsilon, numbers.Real):
            raise InputError(f"epsilon={self.epsilon!r} is no number. Give one above 0.")
        require_positive(epsilon=self.epsilon)
        if self.random_state is not None:
            require_count(0, random_state=self.random_state)
        settings = Settings(
            epsilon=self.epsilon,
            delta=self.delta,
            model=self.model,
            users=frames.USER if has_users else None,
            **given,
        )
        if not settings.mechanism.adds_noise:
            raise InputError(f"The mechanism {settings['mechanism']} gives no guarantee. Drop it.")
        return settings | {"private_evaluation": False}

    def _outputs(self, X: Any) -> np.ndarray:
        validation.check_is_fitted(self)
        X = validation.validate_data(self, _as_table(X), reset=False, skip_check_array=True)
        inputs = inputs_like(frames.named(X, self._names), self._schema)
        return outputs_of(self._model, self._params, inputs).astype(np.float64)


class PrivateClassifier(base.ClassifierMixin, _Estimator):
    """A scikit-learn classifier with differential privacy. It needs no scaling or encoding.

    Guarantee: `guarantee_` covers all that one `fit` keeps, and so every prediction. The columns'
    names and dtypes count as public. Each further fit spends its own ε, and `score` has no noise.

    Args:
        epsilon, delta: the budget of one fit. δ defaults as for `jaxdp train`.
        model: "linear" or "mlp".
        classes: the public list of labels, or "public" to take it from `y`. By default they are
            the labels that many rows have, by a noisy count.
        schema: public facts on columns, as for `--schema`, such as `{"age": [0, 120]}`.
        settings: other training flags, such as `{"epochs": 5}`.
        random_state: makes a fit repeatable. The guarantee fails against whoever knows it.

    Example:
        >>> x = np.random.default_rng(0).normal(37, 1, (2000, 1))
        >>> model = jaxdp.PrivateClassifier(epsilon=3, random_state=0).fit(x, x[:, 0] > 38)
        >>> model.predict([[36.5], [39.0]]).tolist(), model.guarantee_.epsilon
        ([False, True], 3)
    """

    def __init__(
        self,
        epsilon: float = 3.0,
        *,
        delta: float | None = None,
        model: str = "linear",
        classes: Sequence[Any] | str | None = None,
        schema: Mapping[str, Any] | None = None,
        settings: Mapping[str, Any] | None = None,
        random_state: int | None = None,
    ) -> None:
        self.epsilon, self.delta, self.model, self.classes = epsilon, delta, model, classes
        self.schema, self.settings, self.random_state = schema, settings, random_state

    def fit(self, X: Any, y: Any, users: Any = None) -> Self:
        """Trains on all the rows. With `users`, one for each row, ε covers all of a user's rows."""
        X, y = self._checked(X, y)
        labels, values = frames.class_labels(y)
        is_read = isinstance(self.classes, str) and self.classes == "public"
        target = frames.class_field(values, list(values.values()) if is_read else self.classes)
        public = ["the set of labels"] if is_read else []
        read = self._train(X, labels, target, users, public)
        found = np.array([values[name] for name in read.schema.target.values or ()])
        self._order = np.argsort(found)
        self.classes_ = found[self._order]
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Returns each row's probability of each of `classes_`."""
        return special.softmax(self._outputs(X)[:, self._order], axis=1)

    def predict(self, X: Any) -> np.ndarray:
        """Returns each row's likeliest class."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]


class PrivateRegressor(base.RegressorMixin, _Estimator):
    """A scikit-learn regressor with differential privacy. Its guarantee is `PrivateClassifier`'s.

    Args:
        epsilon, delta, model, schema, settings, random_state: as for `PrivateClassifier`.
        bounds: the label's public range, as (low, high). By default noisy statistics find its
            scale, which takes a few hundred rows.

    Example:
        >>> x = np.random.default_rng(0).normal(170, 10, (2000, 1))
        >>> model = jaxdp.PrivateRegressor(epsilon=3, random_state=0).fit(x, x[:, 0] - 100)
        >>> round(float(model.predict([[180]])[0]))
        80
    """

    def __init__(
        self,
        epsilon: float = 3.0,
        *,
        delta: float | None = None,
        model: str = "linear",
        bounds: tuple[float, float] | None = None,
        schema: Mapping[str, Any] | None = None,
        settings: Mapping[str, Any] | None = None,
        random_state: int | None = None,
    ) -> None:
        self.epsilon, self.delta, self.model, self.bounds = epsilon, delta, model, bounds
        self.schema, self.settings, self.random_state = schema, settings, random_state

    def fit(self, X: Any, y: Any, users: Any = None) -> Self:
        """Trains on all the rows. With `users`, one for each row, ε covers all of a user's rows."""
        X, y = self._checked(X, y)
        y = validation.check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        self._train(X, *frames.number_labels(y, self.bounds), users)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Returns each row's number."""
        return self._outputs(X)[:, 0]


def _as_table(X: Any) -> Any:
    """A DataFrame keeps its columns' types. Anything else gets scikit-learn's usual checks."""
    if hasattr(X, "columns"):
        return X
    # In a list of rows, one word would make words of all the numbers.
    dtype = object if isinstance(X, list) else None
    return validation.check_array(X, dtype=dtype, ensure_all_finite=False)

"""Applies a finished run, with its preprocessing, to new rows."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import traverse_util

from jaxdp.data.form import Form
from jaxdp.data.new_rows import NewRows, read_inputs, read_prompts
from jaxdp.data.tables.encoding import ruler_lengths
from jaxdp.data.tables.load import read_like
from jaxdp.data.tables.schema import Schema
from jaxdp.errors import InputError, require_count
from jaxdp.models import catalog, saved
from jaxdp.models.features import Backbone, OnFeatures
from jaxdp.models.model import Model
from jaxdp.models.pretrained.load import load_language_model
from jaxdp.models.tokenizer import BYTES, Tokenizer, of_words
from jaxdp.tasks import TASKS
from jaxdp.tasks.task import Task
from jaxdp.training.assembly import Shapes, assemble
from jaxdp.training.settings import Settings
from jaxdp.transforms.whitening import Whitening
from jaxdp.user_code import names_code

_ROWS_AT_ONCE, _PROMPTS_AT_ONCE = 256, 32
_PRIVATE_FACTS = "private/training.json"


class Predictions(NamedTuple):
    columns: dict[str, Any]  # each has an entry for each new row
    notes: tuple[str, ...] = ()


class FinishedRun:
    """`code` is the user's model. A run's folder may come from anyone, so the file that it names is never run."""

    def __init__(self, source: str, code: str | None) -> None:
        self._source, result = source, saved.read_result("run", source)
        with self._read_as_written():
            if "data" not in result:
                raise InputError(f"run={source} keeps no model. Name the folder of train, or of one federated run.")
            stored, self._data, self._fitted = result["settings"], result["data"], result["model"]
            name, self.data_name = stored["model"], stored["data"]
            if catalog.spec_of(name).generates:
                raise InputError(f"run={source} is a generator, and predicts nothing. Train on its samples.npz.")
            if names_code(name) != (code is not None):
                fix = f"If you trust that file, give model={name}" if code is None else "Drop --model"
                raise InputError(f"run={source} was trained with the model {name}. {fix}.")
            known = {key: stored[key] for key in ("dtype", "scan_layers") if key in stored}
            self._settings = Settings(code or name, "none", **known)
            self._task = _stored_task(result)
            self._form = Form(**{key: stored.get(key) for key in vars(Form())})
            self._schema = self._data["schema"] and Schema.from_json(self._data["schema"])
            self._schema = self._schema and self._with_private_names(self._schema)
            self._shape = tuple(self._data["input_shape"])

    def predict(self, data: str, form: Form, num_tokens: int) -> Predictions:
        if self._schema:
            inputs, notes = read_like(Path(os.path.expanduser(data)), self._schema, form)
            by_place = ("The run publishes no names, so columns are matched by place.",) * (
                self._schema.has_header is None
            )
            return self._predict_rows(NewRows(inputs, None, notes + by_place))
        form.check_for("arrays or text", data)
        if self._task.label_kind == "tokens":
            return self._continue(read_prompts(data, self._form), num_tokens)
        return self._predict_rows(
            read_inputs(data, self._shape, self._data["input_dtype"] == "uint8", self._form.image_size)
        )

    def _with_private_names(self, schema: Schema) -> Schema:
        """Names that the user did not declare stay in `private/`, where the run's owner can still match by them."""
        if schema.has_header is not None or not os.access(Path(self._source).expanduser() / _PRIVATE_FACTS, os.R_OK):
            return schema
        names = saved.read_result("run", self._source, _PRIVATE_FACTS).get("columns")
        if names is None:
            return dataclasses.replace(schema, has_header=False)
        fields = tuple(dataclasses.replace(field, name=name) for field, name in zip(schema.fields, names, strict=True))
        return dataclasses.replace(schema, fields=fields, has_header=True)

    @contextlib.contextmanager
    def _read_as_written(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
            raise InputError(f"run={self._source} is damaged ({error!r}). Copy the whole run again.") from error

    def _model(self) -> tuple[Model, Any]:
        flat, data = saved.read_weights("run", self._source), self._data
        with self._read_as_written():
            params: Any = flat if names_code(self._settings.model) else traverse_util.unflatten_dict(flat, sep="/")
            fixed = {
                name: params.pop(name) for name in ("features", "whitening") if name in params and params is not flat
            }
            lengths = ruler_lengths(self._schema) if self._schema else None
            backbone = None
            if name := self._fitted["backbone"]:
                width = len(params["Dense_0"]["kernel"])
                backbone = Backbone(catalog.build(name, self._shape, width), name), fixed["features"], width
            settings = dataclasses.replace(self._settings, whiten="whitening" in fixed)
            model = assemble(settings, Shapes(self._shape, data["num_classes"], self._task, lengths), backbone)
            if isinstance(model, OnFeatures) and "whitening" in fixed:
                model = dataclasses.replace(model, fixed=model.fixed | {"whitening": Whitening(**fixed["whitening"])})
            expected = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, *self._shape), data["input_dtype"]))
            if jax.tree.map(np.shape, params) != jax.tree.map(lambda leaf: leaf.shape, expected):
                raise InputError(f"run={self._source} holds weights that do not fit {settings.model}. Restore both.")
            return model, jax.device_put(params)

    def _predict_rows(self, rows: NewRows) -> Predictions:
        (model, params), count = self._model(), len(rows.inputs)
        logits, size = jax.jit(model.logits), min(count, _ROWS_AT_ONCE)
        batches = (rows.inputs[np.arange(start, start + size).clip(max=count - 1)] for start in range(0, count, size))
        outputs = np.concatenate([np.asarray(logits(params, batch, *model.frozen)) for batch in batches])[:count]
        columns: dict[str, Any] = {"index": range(count)} | ({"file": rows.files} if rows.files else {})
        return Predictions(columns | model.task.predictions(outputs, self._data["classes"]), rows.notes)

    def _continue(self, prompts: list[str], count: int) -> Predictions:
        require_count(1, num_tokens=count)
        if self._settings.spec.is_pretrained:
            tuned = load_language_model(Path(os.path.expanduser(self._source)) / "model")
            texts = tuned.generate(tuned.weights, prompts, count)
        elif self._form.max_length is None:
            raise InputError(f"run={self._source} was trained on tokens, and has no vocabulary. Train it on text.")
        else:
            has_words = self._settings.spec.reads_words
            words = saved.read_result("run", self._source, "vocabulary.json")["words"] if has_words else None
            texts = _greedy(*self._model(), of_words(words) if words else BYTES, self._shape[0], prompts, count)
        return Predictions({"index": range(len(prompts)), "prediction": texts})


def _stored_task(result: dict[str, Any]) -> Task:
    """A run names its task only if the user did."""
    scale, named = result["model"]["label_scale"], result["settings"].get("task")
    if scale:
        return TASKS[named or "regression"](tuple(scale))
    return TASKS[named or ("next_token" if result["data"]["is_text"] else "classification")]()


def _greedy(model: Model, params: Any, tokenizer: Tokenizer, length: int, prompts: list[str], count: int) -> list[str]:
    """For any causal model, which sees the last `length` tokens."""

    @jax.jit
    def following(params: Any, tokens: jax.Array, ends: jax.Array) -> jax.Array:
        return model.logits(params, tokens)[np.arange(len(ends)), ends].argmax(axis=-1)

    rows, size = (
        [[tokenizer.start, *tokenizer.encode(prompt)] for prompt in prompts],
        min(len(prompts), _PROMPTS_AT_ONCE),
    )
    for start, _ in itertools.product(range(0, len(rows), size), range(count)):
        tokens, ends, group = np.zeros((size, length), np.int32), np.zeros(size, np.int32), rows[start : start + size]
        for place, row in enumerate(group):
            ends[place] = min(len(row), length) - 1
            tokens[place, : ends[place] + 1] = row[-length:]
        for row, token in zip(group, following(params, tokens, ends).tolist(), strict=False):
            row.append(token)
    return [tokenizer.decode(list(itertools.takewhile(tokenizer.end.__ne__, row[-count:]))) for row in rows]

"""A pretrained encoder that classifies texts or images, or predicts a number from them."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.errors import InputError, require_count, spelt
from jaxdp.models.encoder import Encoder, Patches, Tokens
from jaxdp.models.pretrained import export, families, files, images, layout, weights
from jaxdp.models.pretrained.encoders import ENCODERS
from jaxdp.models.pretrained.texts import TextReader
from jaxdp.models.pretrained.tuned import HEAD_LAYERS, Pretrained

_SMALL = 1e-4  # logits times this pass through a tanh unchanged


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Classifier(Pretrained):
    """An encoder with a head, as `load_classifier` returns it.

    `params` are all its weights, or else those that are trained. Pass `*model.frozen` to `loss` and
    `logits`. An image is (height, width, 1 or 3), in uint8 or from 0 to 1, and of any size.

    Attributes:
        reader: for a model of text, its `rows` turns texts into inputs.
        classes: the names that an export gives its outputs.

    Example:
        >>> model = jaxdp.load_classifier("distilbert/distilbert-base-uncased", 2)
        >>> model.reader.rows(["Hello"], max_length=4)[0].shape
        (1, 4)
    """

    module: Encoder
    reader: TextReader | None = None
    classes: tuple[str, ...] | None = None

    def backbone(self) -> "Classifier":
        """The same model without its head. Its outputs are its features."""
        kept = {name: part for name, part in self.weights.items() if name not in HEAD_LAYERS}
        return dataclasses.replace(self, module=self.module.clone(outputs=0), weights=kept)

    def with_linear_head(self, kernel: np.ndarray, bias: np.ndarray) -> "Classifier":
        """Undoes `backbone`, with outputs of `features @ kernel + bias`."""
        module, count = self.module.clone(outputs=len(bias)), len(bias)
        layers = {"head": {"kernel": kernel, "bias": bias}}
        if module.has_hidden_head:
            # The hidden layer holds the outputs and their negatives, and so passes them on:
            # relu(z) − relu(−z) is z, and for a small z, tanh(z) − tanh(−z) is 2z.
            scale, gain = (_SMALL, 2 * _SMALL) if module.pooling == "tanh" else (1, 1)
            spread = np.eye(count, module.width) - np.eye(count, module.width, count)
            layers = {
                "hidden": {"kernel": scale * kernel @ spread, "bias": scale * bias @ spread},
                "head": {"kernel": spread.T / gain, "bias": np.zeros(count)},
            }
        layers = jax.tree.map(np.float32, layers)
        return dataclasses.replace(self, module=module, weights=self.weights | layers)

    def _prepare(self, inputs: jax.Array) -> jax.Array:
        return inputs if self.reader else super()._prepare(inputs)

    def _is_always_trained(self, path: tuple[str, ...]) -> bool:
        return path[0] in HEAD_LAYERS

    def _write_adapter(self, folder: Path, params: Any) -> None:
        task = "SEQ_CLS" if self.reader and self.module.outputs else None
        rank = self.lora_rank or 0
        params = self._with_task(params) if self.module.outputs else params
        export.write_adapter(folder, self.name, self.family, params, rank, task)

    def _write_model(self, folder: Path, weights: Any) -> None:
        module, changes = self.module, dict[str, Any]()
        kind = "MaskedLM" if module.label_words else "SequenceClassification"
        if isinstance(module.inputs, Patches):
            kind = "ImageClassification"
            changes |= {"image_size": module.inputs.side, "use_mask_token": False}
        if module.outputs:
            names = self.classes or [str(number) for number in range(module.outputs)]
            changes["id2label"] = dict(enumerate(names))
            changes["label2id"] = {name: number for number, name in enumerate(names)}
            changes["problem_type"] = "regression" if module.outputs == 1 else None
        changes["architectures"] = [f"{self.family.class_name}For{kind}"]
        export.write_model(folder, self.source, self.family, self._with_task(weights), **changes)
        if isinstance(module.inputs, Patches):
            config = images.processor_config(self.source, module.inputs)
            export.write_json(folder / images.PROCESSOR, config)

    def _with_task(self, weights: Any) -> Any:
        """An export has no task to scale or correct its outputs, so its last layer does that."""
        count = self.module.outputs or len(self.module.label_words)
        shifts, ones = (np.asarray(self.task.outputs(jnp.full(count, x))) for x in (0.0, 1.0))
        factor = self.task.scale[1] if self.task.scale else ones[0] - shifts[0]
        if self.module.outputs:
            head = weights["head"]
            layer = {"kernel": factor * head["kernel"], "bias": factor * head["bias"] + shifts}
            return weights | {"head": layer}
        biases = factor * np.asarray(weights["word_bias"])
        biases[list(self.module.label_words)] += shifts
        norm = {name: factor * part for name, part in weights["word_norm"].items()}
        return weights | {"word_norm": norm, "word_bias": biases}


def load_classifier(
    name: str | os.PathLike[str],
    num_classes: int | None = None,
    *,
    template: str | None = None,
    label_words: Sequence[str] | None = None,
    resolution: int | None = None,
    lora_rank: int | None = None,
    lora_layers: Sequence[str] | None = None,
    biases_only: bool = False,
    dtype: str = "float32",
    scan: bool = False,
    remat: bool = False,
) -> Classifier:
    """A pretrained model that classifies texts or images.

    Args:
        name: a BERT, RoBERTa, DistilBERT, MiniLM, ViT or DINOv2, as for `load_language_model`.
        num_classes: the outputs of a new head. By default the model keeps the head that it has.
        template: in place of a head, a sentence such as "{} It was {mask}." for each text.
        label_words: with a `template`, the word that fills the mask for each class.
        resolution: the side that images are scaled to. By default it is the model's own.
        lora_rank, lora_layers, biases_only, dtype, scan, remat: as for `load_language_model`.
            A head is always trained.

    Returns:
        The model, with its `loss`, a `reader` of texts, and a method to export.

    Example:
        >>> model = jaxdp.load_classifier("facebook/dinov2-small", 10, resolution=28)
        >>> model.logits(model.init(jax.random.key(0)), np.zeros((32, 32, 3), np.uint8)).shape
        (10,)
    """
    name, narrow = os.fspath(name), families.dtype_named(dtype)
    config, family = families.find(name, ENCODERS)
    folder, reader = files.locate(name, weights=False), None
    if num_classes is not None:
        require_count(1, num_classes=num_classes)
    if (template is None) != (label_words is None):
        raise InputError(f"Give {spelt('template')} and {spelt('label_words')} together.")
    with families.trusting_config(name):
        outputs = num_classes or len(config.get("id2label", "01"))
        stored = family.build(config, narrow).clone(outputs=0 if label_words else outputs)
        if isinstance(stored.inputs, Patches):
            _refuse_options(name, "images", template=template)
            example: Any = jnp.zeros((1, 1, 3))
            module = stored.clone(inputs=images.read_patches(folder, stored.inputs, resolution))
        else:
            _refuse_options(name, "text", resolution=resolution)
            example = jnp.zeros(1, jnp.int32)
            reader = TextReader.of(folder, stored.inputs.padding, template)
            stored = module = _for_text(stored, stored.inputs, reader, label_words, num_classes)
        shapes = weights.shapes_of(stored, example)
    tuning = weights.tuning_fields(module, family, shapes, lora_rank, lora_layers, biases_only)
    source, module = files.locate(name, weights=True), module.clone(scan=scan, remat=remat)
    read = functools.partial(_read, source, family, module, shapes, num_classes is not None)
    return Classifier(
        module=module,
        reader=reader,
        family=family,
        source=source,
        name=files.lasting_name(name),
        **tuning,
        **weights.held(module, read, bool(lora_rank or biases_only)),
    )


def read_text_reader(name: str, template: str | None) -> TextReader:
    """A model's, without its weights."""
    return TextReader.of(files.locate(name, weights=False), _inputs_of(name).padding, template)


def photo_side(name: str, resolution: int | None) -> int:
    """The side that a model scales a photo to, before it cuts any border off."""
    with families.trusting_config(name):
        found = images.read_patches(files.locate(name, weights=False), _inputs_of(name), resolution)
    return found.shorter_side or found.side


def _inputs_of(name: str) -> Any:
    config, family = families.find(name, ENCODERS)
    with families.trusting_config(name):
        return family.build(config, None).inputs


def _refuse_options(name: str, kind: str, **options: Any) -> None:
    for option, value in options.items():
        if value is not None:
            raise InputError(f"{name} is a model of {kind}, and takes no {spelt(option)}. Drop it.")


def _for_text(
    module: Encoder,
    tokens: Tokens,
    reader: TextReader,
    label_words: Sequence[str] | None,
    num_classes: int | None,
) -> Encoder:
    if reader.tokenizer.get_vocab_size() > tokens.vocabulary:
        raise InputError("The tokenizer has more tokens than its model. Use the model's own.")
    words = tuple(map(reader.token_of, label_words or ()))
    if label_words is not None and (
        len(set(words)) != len(words) or len(words) != (num_classes or max(len(words), 2))
    ):
        raise InputError(
            f"{spelt('label_words')} has {len(set(words))} different words. "
            "Give one for each class, in the classes' order."
        )
    mask = -1 if reader.mask is None else reader.mask
    return module.clone(
        inputs=tokens._replace(separator=reader.separator, mask=mask), label_words=words
    )


def _read(
    source: Path, family: layout.Family, module: Encoder, shapes: weights.Flat, is_head_new: bool
) -> weights.Flat:
    stored = {path: one for path, one in shapes.items() if not is_head_new or path[0] != "head"}
    heads = {path[0] for path in shapes} & {*HEAD_LAYERS, "word_hidden", "word_norm", "word_bias"}
    found = weights.read_weights(source, family, stored, optional=sorted(heads))
    for path in shapes.keys() - found.keys():
        if module.label_words:
            raise InputError(
                f"{source} has no head for filling a mask. Use a model that has one, such as "
                f"FacebookAI/roberta-base, or drop {spelt('template')}."
            )
        if not is_head_new:
            raise InputError(f"{source} has no head to classify with. Give num_classes.")
        # A new hidden layer passes the features on, and a new head starts with no opinion.
        is_square = path == ("hidden", "kernel")
        found[path] = np.float32(
            np.eye(module.width) if is_square else np.zeros(shapes[path].shape)
        )
    if isinstance(module.inputs, Patches):
        count = module.inputs.side // module.inputs.patch
        found["positions",] = images.resized_positions(found["positions",], count)
    return found

"""The published encoders' tokens and logits, beside those of transformers.

Needs [bench] and the Hub.

python experiments/language/encoder_parity.py --size=cpu
"""

import dataclasses
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import torch
import transformers
from sklearn import datasets

import jaxdp
from common import experiment
from common.tables import Row
from jaxdp.models import Classifier

TEXT_MODELS = (
    "distilbert/distilbert-base-uncased",
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
    "sentence-transformers/all-MiniLM-L6-v2",
)
IMAGE_MODELS = "google/vit-base-patch16-224", "facebook/dinov2-small"
FIRSTS = ["A naïve, tender film: 9/10!", "The plot drags on and on. " * 9, "Why?"]
SECONDS = ["It is good.", "Nobody in it is worth our while. " * 4, "Because."]
CLASSES, LENGTH, TOLERANCE = 3, 48, 1e-3


def with_head_of(theirs: torch.nn.Module, name: str, folder: Path) -> Classifier:
    """Ours from the published files, with the head that transformers has read or drawn."""
    theirs.save_pretrained(folder)
    saved = jaxdp.load_classifier(folder)
    ours = jaxdp.load_classifier(name, saved.module.outputs)
    head = {layer: saved.weights[layer] for layer in saved.weights.keys() & {"hidden", "head"}}
    return dataclasses.replace(ours, weights=ours.weights | head)


def of_text(name: str, folder: Path) -> Row:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=CLASSES
    )
    tokenizer.save_pretrained(folder)
    ours = with_head_of(theirs, name, folder)
    assert ours.reader
    tokens = ours.reader.rows(FIRSTS, SECONDS, max_length=LENGTH)[0]
    given = tokenizer(
        FIRSTS,
        SECONDS,
        padding="max_length",
        truncation=True,
        max_length=LENGTH,
        return_tensors="pt",
    )
    error = jax.jit(ours.logits)(ours.weights, tokens) - theirs(**given).logits.numpy()
    return {
        "model": name,
        "inputs": "text",
        "input_error": float((tokens != given["input_ids"].numpy()).mean()),
        "logit_error": float(abs(error).max()),
    }


def of_images(name: str, folder: Path) -> Row:
    """Pillow rounds a scaled image to 8 bits, so the check is on one that needs no scaling."""
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    theirs = transformers.AutoModelForImageClassification.from_pretrained(name)
    processor.save_pretrained(folder)
    ours, photo = with_head_of(theirs, name, folder), datasets.load_sample_image("flower.jpg")
    side = processor.size.get("shortest_edge") or processor.size["height"]

    def error(image: np.ndarray) -> float:
        expected = theirs(**processor(image.copy(), return_tensors="pt")).logits.numpy()[0]
        return float(abs(jax.jit(ours.logits)(ours.weights, image) - expected).max())

    return {
        "model": name,
        "inputs": "images",
        "logit_error": error(photo[100 : 100 + side, 200 : 200 + side]),
        "logit_error_if_scaled": error(photo),
    }


def main() -> None:
    torch.manual_seed(0)
    rows = []
    for name in (*TEXT_MODELS, *IMAGE_MODELS):
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            rows.append((of_text if name in TEXT_MODELS else of_images)(name, Path(folder)))
    experiment.write("encoder_parity", rows, panels="inputs", labels=["model"], bars="logit_error")
    for row in rows:
        if row["logit_error"] > TOLERANCE or row.get("input_error"):
            sys.exit(f"{row['model']} differs from transformers.")


if __name__ == "__main__":
    experiment.start(main)

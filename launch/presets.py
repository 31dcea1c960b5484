"""Runs at the published scale, for accelerators.

None has been run or tuned. {gsm8k} is that flag's path.
"""

from grid import Grid

_IMAGES = "--delta=1e-5 --max_norm=0.1 --optimizer=sgd --mesh=data"
_AUGMENTED = "--augment=shift,flip --ema_decay=0.999 --schedule=constant --learning_rate=4"
_DEFENCE = "defend --model=resnet18 --epochs=60 --fraction=0.1 --num_shadows=16 --mesh=data"
_TEXT = (
    "train --data={gsm8k} --max_length=512 --epsilon=8 --dtype=bfloat16 --scan_layers --mesh=fsdp"
)
_ATTACKS = ("attacks.LiRA+before+all.auc.value", "attacks.LiRA+after+kept.auc.value")


def _images(arguments: str) -> Grid:
    return Grid(f"train {arguments} {_IMAGES}".split(), seeds=5)


def _text(model: str) -> Grid:
    return Grid(
        f"{_TEXT} --model=hf:{model}".split(),
        {"mechanism": ["dpsgd", "blogs"]},
        metrics=["test_perplexity"],
    )


PRESETS = {
    "cifar10_cnn": _images(
        "--data=tfds:cifar10 --model=deep_cnn --epsilon=3 --batch_size=1024 --epochs=30 "
        "--learning_rate=1"
    ),
    "cifar10_scatternet": _images(
        "--data=tfds:cifar10 --model=scatternet --epsilon=3 --batch_size=8192 --epochs=60 "
        "--learning_rate=4"
    ),
    "cifar10_wide_resnet": _images(
        "--data=tfds:cifar10 --model=wide_resnet40 --epsilon=8 --batch_size=16384 --epochs=655 "
        f"--views=32 {_AUGMENTED}"
    ),
    "cifar100_wide_resnet": _images(
        "--data=tfds:cifar100 --model=wide_resnet --epsilon=8 --batch_size=4096 --epochs=200 "
        f"--views=16 {_AUGMENTED}"
    ),
    **{
        f"{data}_defence": Grid(
            f"{_DEFENCE} --data=tfds:{data}".split(), metrics=["test_accuracy", *_ATTACKS]
        )
        for data in ("cifar10", "cifar100")
    },
    "gpt2": _text("openai-community/gpt2"),
    "gpt2_medium": _text("openai-community/gpt2-medium"),
    "gpt2_large": _text("openai-community/gpt2-large --remat"),
    "llama_1b": _text("TinyLlama/TinyLlama-1.1B-Chat-v1.0 --remat"),
}

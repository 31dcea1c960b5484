"""The names that `--model` takes."""

from typing import TYPE_CHECKING

from jaxdp.registry import Registry

if TYPE_CHECKING:
    from jaxdp.models.spec import ModelSpec

MODELS: Registry["ModelSpec"] = Registry(
    "model",
    {
        "linear": "jaxdp.models.row_specs:LINEAR",
        "mlp": "jaxdp.models.row_specs:MLP",
        "cnn": "jaxdp.models.image_specs:CNN",
        "norm_cnn": "jaxdp.models.image_specs:NORM_CNN",
        "deep_cnn": "jaxdp.models.image_specs:DEEP_CNN",
        "resnet": "jaxdp.models.image_specs:RESNET",
        "resnet18": "jaxdp.models.image_specs:RESNET18",
        "wide_resnet": "jaxdp.models.image_specs:WIDE_RESNET",
        "wide_resnet40": "jaxdp.models.image_specs:WIDE_RESNET40",
        "scatternet": "jaxdp.models.image_specs:SCATTERNET",
        "lstm": "jaxdp.models.text_specs:LSTM",
        "tied_lstm": "jaxdp.models.text_specs:TIED_LSTM",
        "gpt": "jaxdp.models.text_specs:GPT",
        "gan": "jaxdp.models.row_specs:GAN",
    },
)

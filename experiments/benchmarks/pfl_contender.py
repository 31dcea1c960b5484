"""FedAvg in pfl-research, on a PyTorch twin of the MLP."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

os.environ["PFL_PYTORCH_DEVICE"] = "cpu"

from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.data import FederatedDataset, get_user_sampler
from pfl.data.dataset import Dataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Weighted
from pfl.model.pytorch import PyTorchModel


class Twin(torch.nn.Sequential):
    def loss(self, inputs: Any, labels: Any) -> Any:
        return torch.nn.functional.cross_entropy(self(inputs), labels)

    def metrics(self, inputs: Any, labels: Any) -> dict[str, Any]:
        return {"nothing": Weighted(0, 1)}  # its first round evaluates, which is no part of the job


def rounds(
    widths: list[int], clients: list[Any], local_steps: int, rate: float, count: int
) -> Callable[[], Any]:
    """`count` rounds of all the clients, without privacy.

    Each one's rows make one pass of `local_steps` batches.
    """
    twin = Twin(torch.nn.Linear(*widths[:2]), torch.nn.ReLU(), torch.nn.Linear(*widths[1:]))
    model = PyTorchModel(twin, torch.optim.SGD, torch.optim.SGD(twin.parameters(), 1.0))
    held = [
        (torch.from_numpy(inputs), torch.from_numpy(labels.astype(np.int64)))
        for inputs, labels in clients
    ]
    data = FederatedDataset(
        lambda user: Dataset(held[user]), get_user_sampler("minimize_reuse", list(range(len(held))))
    )
    run = NNAlgorithmParams(
        central_num_iterations=count,
        evaluation_frequency=10**6,
        train_cohort_size=len(held),
        val_cohort_size=0,
    )
    local = NNTrainHyperParams(
        local_num_epochs=1,
        local_learning_rate=rate,
        local_batch_size=len(held[0][1]) // local_steps,
    )
    given = (
        run,
        SimulatedBackend(data, data),
        model,
        local,
        NNEvalHyperParams(local_batch_size=None),
    )
    return lambda: FederatedAveraging().run(*given, send_metrics_to_platform=False)

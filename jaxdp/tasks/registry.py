"""The names that `--task` takes."""

from typing import TYPE_CHECKING

from jaxdp.registry import Registry

if TYPE_CHECKING:
    from jaxdp.tasks.task import Task

TASKS: Registry[type["Task"]] = Registry(
    "task",
    {
        "classification": "jaxdp.tasks.classification:Classification",
        "regression": "jaxdp.tasks.regression:Regression",
        "next_token": "jaxdp.tasks.next_token:NextToken",
    },
)

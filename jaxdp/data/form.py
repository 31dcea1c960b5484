"""How the user's files are to be read."""

import dataclasses

from jaxdp.errors import InputError

RECORDS = ("lines", "paragraphs")
DECIMALS = ("point", "comma")
DEFAULT_LENGTH = 128
# The settings that each kind of data reads.
_READS = {
    "text": ("test_data", "max_length", "records", "prompt_field", "response_field", "vocabulary"),
    "tables": ("test_data", "label", "task", "schema", "header", "decimal", "classes"),
    "folders of images": ("test_data", "image_size", "classes", "colour"),
    "arrays": ("num_classes",),
}


@dataclasses.dataclass(frozen=True)
class Form:
    """None stands for the default, so that a setting which does not apply can be refused."""

    test_data: str | None = None
    max_length: int | None = None
    records: str | None = None
    prompt_field: str | None = None
    response_field: str | None = None
    label: str | None = None
    task: str | None = None
    schema: str | None = None
    header: bool | None = None
    decimal: str | None = None
    image_size: int | None = None
    drop_duplicates: bool = False
    classes: str | None = None  # with commas between them
    num_classes: int | None = None
    colour: bool | None = None
    vocabulary: str | None = None

    def check_for(self, kind: str, data: str) -> None:
        for name, value in vars(self).items():
            readers = [other for other, names in _READS.items() if name in names]
            if value is not None and readers and kind not in readers:
                raise InputError(
                    f"{name}={value} is for {' or '.join(readers)}, and data={data} holds {kind}. Drop it."
                )

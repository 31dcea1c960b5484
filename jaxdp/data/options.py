"""How the user's files are to be read."""

import dataclasses

from jaxdp.errors import InputError
from jaxdp.options import check_options, option
from jaxdp.tasks.registry import TASKS

RECORDS = ("lines", "paragraphs")
DECIMALS = ("point", "comma")
DEFAULT_LENGTH = 128
# The settings that each kind of data reads.
_READS = {
    "text": ("test_data", "max_length", "records", "prompt_field", "response_field", "vocabulary"),
    "tables": (
        *("test_data", "label", "text", "task", "schema", "header", "decimal", "classes", "group"),
    ),
    "folders of images": ("test_data", "image_size", "classes", "colour"),
    "arrays": ("num_classes", "scale_inputs"),
}


@dataclasses.dataclass(frozen=True)
class DataOptions:
    """The data

    How to read a file. Each option is a flag of `jaxdp train`. None stands for the default, so
    that an option which does not apply to the file can be refused.

    Example:
        >>> DataOptions(label="outcome").max_length is None
        True
    """

    test_data: str | None = option(
        "A table, text or images to evaluate on. Default: a part of --data.", None
    )
    max_length: int | None = option(
        f"The tokens kept of each text record. Default: {DEFAULT_LENGTH}.", None
    )
    records: str | None = option(
        "What one record, the unit of privacy, is in a .txt. Default: lines.", None, RECORDS
    )
    prompt_field: str | None = option(
        "With --response_field, the field or column that is given and not learnt.", None
    )
    response_field: str | None = option(
        "The field or column to learn. Default: text, response, completion, answer, output or "
        "messages.",
        None,
    )
    label: str | None = option(
        "A table's column to predict: its name, or its number from 0. Default: the last.", None
    )
    text: str | None = option(
        "A table's column of text to classify by, or two with a comma. No other is an input.", None
    )
    task: str | None = option(
        "What the label is. Default: classification, unless it is many numbers.", None, TASKS
    )
    schema: str | None = option(
        "A JSON file of public facts on a table's columns: types, bounds and categories.", None
    )
    header: bool | None = option(
        "Whether a table has a row of names; or --noheader. Default: as its cells show.", None
    )
    decimal: str | None = option(
        "A table's decimal mark. Default: as its cells show.", None, DECIMALS
    )
    image_size: int | None = option(
        "Cut and scale each image of a folder to a square of this many pixels. "
        "Default: the size that most have, or else 64.",
        None,
    )
    drop_duplicates: bool = option(
        "Train on one of each set of exact copies, so that ε covers them all.", False
    )
    classes: str | None = option(
        "The public classes of a table or of images, with commas. Default: the common ones.", None
    )
    num_classes: int | None = option(
        "The public number of classes, or tokens, of arrays. Default: as most rows show.", None
    )
    scale_inputs: bool | None = option(
        "Scale arrays that are in raw units; or --noscale_inputs. "
        "Default: except for a model of your own.",
        None,
    )
    group: str | None = option(
        "A table's column, such as a sex or a site. Each of its values gets its own results.", None
    )
    colour: bool | None = option(
        "Whether images have colour; or --nocolour. Default: if many of them do.", None
    )
    vocabulary: str | None = option(
        "For lstm, a file of public text or words. Default: the data's common words.", None
    )
    is_text: bool = False  # no flag: the model continues text, so a .json file holds records
    # No flag. A run that is resumed reads its data as the release that began it did.
    encoding: int = 2

    def __post_init__(self) -> None:
        check_options(self, vars(self))

    @property
    def text_columns(self) -> list[str]:
        return [] if self.text is None else [name.strip() for name in self.text.split(",")]

    def check_for(self, kind: str, data: str) -> None:
        if len(self.text_columns) > 2:
            raise InputError(f"--text={self.text} names too many columns. Give one, or two.")
        for name, value in vars(self).items():
            readers = [other for other, names in _READS.items() if name in names]
            if name == "max_length" and self.text is not None:
                continue
            if value is not None and readers and kind not in readers:
                raise InputError(
                    f"--{name}={value} is for {' or '.join(readers)}, and --data={data} holds "
                    f"{kind}. Drop it."
                )

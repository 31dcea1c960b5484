"""How a text file is cut into records. Each record is one unit of privacy."""

import dataclasses

RECORDS = ("lines", "paragraphs")
DEFAULT_LENGTH = 128


@dataclasses.dataclass(frozen=True)
class TextFormat:
    """None stands for the default, so that a setting which does not apply can be refused."""

    test_data: str | None = None
    max_length: int | None = None
    records: str | None = None
    prompt_field: str | None = None
    response_field: str | None = None

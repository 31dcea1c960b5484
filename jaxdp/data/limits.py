"""How much data is held in memory."""

from jaxdp.errors import InputError

MOST_BYTES = 8 * 2**30
OR_STREAM = "Use a subset; or to train from disk, save a folder of .npy files"


def check_size(
    source: str, num_bytes: int, limit: int | None = None, fix: str = "Use a subset"
) -> None:
    limit = limit or MOST_BYTES
    if num_bytes > limit:
        raise InputError(
            f"{source} holds {num_bytes / 2**30:,.1f} GiB, past the limit of {limit // 2**30} GiB. "
            f"{fix}."
        )

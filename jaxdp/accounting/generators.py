"""How a guarantee names the randomness that it rests on."""

import dataclasses

from jaxdp.accounting.guarantee import INSECURE, SEEDED, Guarantee

# By whether the run is secure.
USUAL = {
    True: "ChaCha12 and ChaCha20",
    False: "ChaCha8, Philox and PCG64, for simulations and not cryptographic",
}
ON_HOST = {True: "ChaCha20", False: "Philox and PCG64, for simulations and not cryptographic"}
OF_FORMAT_1 = {
    True: "ChaCha20, with noise that ends at 9.4 standard deviations",
    False: "Threefry, Philox and PCG64, not cryptographic, with noise that ends at 6.7 "
    "standard deviations",
}


def named(
    found: Guarantee, secure: bool, seeded: bool, generators: dict[bool, str] = USUAL
) -> Guarantee:
    """`found` with its generator, and with the attackers that it then leaves out."""
    keys = (
        "keys that are only as secret as the seed"
        if seeded
        else f"{256 if secure else 64}-bit keys"
    )
    left_out = found.not_covered
    if not secure:
        left_out += (INSECURE,)
    if seeded:
        left_out += (SEEDED,)
    return dataclasses.replace(
        found, generator=f"{generators[secure]}, under {keys}", not_covered=left_out
    )

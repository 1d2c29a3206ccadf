"""Independent random streams, named by what they are for."""

import hashlib


def derive_seed(*parts: object) -> int:
    """A 63-bit seed that depends on the parts alone, on every machine and in every release."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1

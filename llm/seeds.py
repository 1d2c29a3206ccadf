"""Seeds for independent random streams, derived from the run's seed and what each stream is for."""

import hashlib


def derive_seed(*parts: object) -> int:
    """A 63-bit seed that depends on the parts alone, on every machine and in every release."""
    name = "/".join(str(part) for part in parts)
    digest = hashlib.blake2b(name.encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1

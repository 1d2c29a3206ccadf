"""The alphabet of byte-level BPE, in which one printable character stands for each byte."""


def _byte_characters() -> list[str]:
    """Return GPT-2's table: a printable byte stands for itself, and the others take the code points from 256 on."""
    printable_bytes = {*range(33, 127), *range(161, 173), *range(174, 256)}
    characters = []
    next_code_point = 256
    for byte in range(256):
        if byte in printable_bytes:
            characters.append(chr(byte))
        else:
            characters.append(chr(next_code_point))
            next_code_point += 1
    return characters


BYTE_CHARACTERS = _byte_characters()  # indexed by byte

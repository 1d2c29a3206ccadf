"""A tiktoken encoding as a `tokenizers` model with the same ids, so that it is stored like any other."""

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from llm.data.tokenizer import BYTE_CHARACTERS
from llm.errors import UserError

_PROBE = "It's 1234567 o'CLOCK,\r\n\n  naïve 東京 🙂\t\tdef f(x):  \n    return x/2  \n "


def from_tiktoken(name: str) -> tokenizers.Tokenizer:
    try:
        import tiktoken
    except ImportError:
        raise UserError(f"{name} is a tiktoken encoding. Install it: pip install tiktoken") from None
    if name not in tiktoken.list_encoding_names():
        raise UserError(f"tiktoken has no encoding {name}; it has {', '.join(tiktoken.list_encoding_names())}.")
    try:
        encoding = tiktoken.get_encoding(name)
    except OSError as error:
        cure = "Without a network, point TIKTOKEN_CACHE_DIR at a copy."
        raise UserError(f"tiktoken could not download {name} ({type(error).__name__}). {cure}") from None

    def spell(token: bytes) -> str:
        return "".join(BYTE_CHARACTERS[byte] for byte in token)

    # tiktoken joins whichever neighbours make the lowest-ranked token, so every way to halve a token is a merge.
    ranks = encoding._mergeable_ranks
    merges = [
        (spell(token[:cut]), spell(token[cut:]))
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    vocabulary = {spell(token): rank for token, rank in ranks.items()} | encoding._special_tokens
    unused = set(range(encoding.n_vocab)) - set(vocabulary.values())  # `tokenizers` complains of gaps, on stdout
    vocabulary |= {f"<|unused {index}|>": index for index in unused}
    model = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    # In the regex dialect of `tokenizers`, {1,3}+ repeats and is not possessive, and $ ends any line.
    pattern = tokenizers.Regex(encoding._pat_str.replace("{1,3}+", "{1,3}").replace("$", r"\z"))
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    model.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(pattern, "isolated"), byte_level])
    model.decoder = decoders.ByteLevel()
    model.add_special_tokens(list(encoding._special_tokens))
    if model.encode(_PROBE).ids != encoding.encode_ordinary(_PROBE):
        raise UserError(f"{name} does not give tiktoken's ids once converted. Use a Hugging Face copy of it.")
    return model

"""Converts a SentencePiece model, such as Llama 2's `tokenizer.model`, to a `tokenizers.Tokenizer`."""

from typing import Any

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors

from llm.errors import UserError

_SPACE = "\u2581"  # how SentencePiece writes a space
_CHECK_TEXTS = ("The cat, which had 12 lives, sat.", " def f(x):\n\treturn x  # naïve ﬁ 東京 🙂 ", "")


def from_sentencepiece(data: bytes, name: str) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """Return the converted tokenizer, and its special tokens under transformers' keys. `name` is for messages."""
    try:
        from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2
    except ImportError:
        raise UserError(f"{name} is a SentencePiece model. Run `pip install sentencepiece protobuf`.") from None

    try:
        original = SentencePieceProcessor(model_proto=data)
        proto = sentencepiece_model_pb2.ModelProto.FromString(data)  # type: ignore[attr-defined]
        if not proto.pieces:
            raise RuntimeError("no pieces")
    except RuntimeError:
        raise UserError(
            f"{name} is not a SentencePiece model. Llama 3's file of that name is none: use its tokenizer.json."
        ) from None

    special_ids = {
        "unk_token": original.unk_id(),
        "bos_token": original.bos_id(),
        "eos_token": original.eos_id(),
        "pad_token": original.pad_id(),
    }
    special_tokens = {key: proto.pieces[token_id].piece for key, token_id in special_ids.items() if token_id >= 0}
    backend = _build_backend(proto, original.unk_id(), name)
    if "bos_token" in special_tokens:  # The models that come with such a file were trained with it.
        bos = (special_tokens["bos_token"], original.bos_id())
        backend.post_processor = processors.TemplateProcessing([bos[0], "$A"], special_tokens=[bos])

    for text in _CHECK_TEXTS:
        # Sorted, because the two libraries may order pieces differently where the scores tie, as in a run of spaces.
        if sorted(backend.encode(text, add_special_tokens=False).ids) != sorted(original.encode(text)):
            raise UserError(f"{name} has SentencePiece options that cannot be converted. Give a tokenizer.json.")
    return backend, special_tokens


def _build_backend(proto: Any, unk_id: int, name: str) -> tokenizers.Tokenizer:
    trainer = proto.trainer_spec
    special = [piece.piece for piece in proto.pieces if piece.type in (piece.CONTROL, piece.UNKNOWN)]
    user_defined = [piece.piece for piece in proto.pieces if piece.type == piece.USER_DEFINED]
    splits = []
    if user_defined:  # These are always one token, and the longest match wins.
        longest_first = sorted(user_defined, key=len, reverse=True)
        splits.append(pre_tokenizers.Split(Regex("|".join(map(_escape, longest_first))), "isolated"))

    if trainer.model_type == trainer.BPE:
        backend = tokenizers.Tokenizer(_bpe(proto, unk_id, whole_pieces=bool(user_defined)))
        if user_defined:
            splits.append(_split_within(special, whole_only=True))
    elif trainer.model_type == trainer.UNIGRAM:
        scores = [(piece.piece, piece.score) for piece in proto.pieces]
        backend = tokenizers.Tokenizer(models.Unigram(scores, unk_id, trainer.byte_fallback))
        splits.append(_split_within(special, whole_only=False))
    else:
        raise UserError(f"{name} is a SentencePiece model of words or characters. Only BPE and unigram are converted.")

    backend.normalizer = _normalizer(proto.normalizer_spec)
    if splits:
        backend.pre_tokenizer = pre_tokenizers.Sequence(splits)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if proto.normalizer_spec.add_dummy_prefix:
        steps.append(decoders.Strip(" ", 1))
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(special)
    backend.encode_special_tokens = True
    return backend


def _split_within(special: list[str], whole_only: bool) -> pre_tokenizers.Split:
    """Split a quoted `</s>` or `<0x41>` before its last character, so that the model cannot take it for that token.

    A unigram model finds any piece anywhere. A BPE that looks pieces up whole finds one only between other splits.
    """
    start, end = (r"\A", r"\z") if whole_only else ("", "")
    patterns = [f"(?<={start}{_escape(piece[:-1])}){_escape(piece[-1])}{end}" for piece in special]
    patterns.append(rf"(?<={start}<0x\h\h)>{end}")
    return pre_tokenizers.Split(Regex("|".join(patterns)), "merged_with_next")


def _bpe(proto: Any, unk_id: int, whole_pieces: bool) -> models.BPE:
    """SentencePiece joins the two neighbours that make the piece of highest score. So every such pair is a merge."""
    vocabulary = {piece.piece: token_id for token_id, piece in enumerate(proto.pieces)}
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == piece.NORMAL}
    merges = []
    for piece in sorted(scores, key=lambda piece: -scores[piece]):
        for cut in range(1, len(piece)):
            if piece[:cut] in scores and piece[cut:] in scores:
                merges.append((piece[:cut], piece[cut:]))
    return models.BPE(
        vocabulary,
        merges,
        unk_token=proto.pieces[unk_id].piece,
        fuse_unk=True,
        byte_fallback=proto.trainer_spec.byte_fallback,
        ignore_merges=whole_pieces,
    )


def _normalizer(spec: Any) -> normalizers.Normalizer:
    steps: list[Any] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    steps.append(normalizers.Replace(" ", _SPACE))
    return normalizers.Sequence(steps)


def _escape(text: str) -> str:
    """A pattern that matches this text, in the syntax of the regular expressions of `tokenizers`."""
    return "".join(f"\\x{{{ord(character):x}}}" for character in text)

"""Writes token files in the layouts of other trainers. Each function takes the documents as lists of token ids."""

import gzip
import itertools
import json
import struct

import numpy as np
import tokenizers

MEGATRON_CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "float64": 6, "float32": 7, "uint16": 8}


def words(folder, size):
    """Write a tokenizer with `size` ids, of which the last is EOS and the one before it BOS, and return its path."""
    vocabulary = {f"w{index}": index for index in range(size - 2)} | {"<s>": size - 2, "</s>": size - 1}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w0"))
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    return str(folder)


def flat(documents, dtype):
    return np.array(list(itertools.chain(*documents)), dtype).tobytes()


def ends_of(sequences):
    return np.cumsum([len(sequence) for sequence in sequences], dtype=np.int64)


def megatron(documents, dtype="uint16", sentence_length=None, code=None, starts=None):
    sequences = []
    document_starts = [0]
    for document in documents:
        step = sentence_length or len(document)
        sequences += [document[start : start + step] for start in range(0, len(document), step)]
        document_starts.append(len(sequences))
    starts = np.array(document_starts if starts is None else starts, np.int64)
    lengths = np.array([len(sequence) for sequence in sequences], np.int32)
    offsets = (ends_of(sequences) - lengths) * np.dtype(dtype).itemsize
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, code or MEGATRON_CODES[dtype], len(lengths), len(starts))
    index = header + lengths.tobytes() + offsets.tobytes() + starts.tobytes()
    return {"a_text_document.bin": flat(documents, dtype), "a_text_document.idx": index}


def megatron_lazy(documents):
    count = len(documents)
    header = struct.pack("<8s6Q", b"TNTIDX", 1, 4, 4, count, count, count + 1)
    arrays = [range(count + 1), [0, *ends_of(documents)], map(len, documents), range(count + 1)]
    return {"a.bin": flat(documents, "int32"), "a.idx": header + flat(arrays, "int64")}


def olmo(documents, dtype="uint16"):
    bounds = itertools.pairwise([0, *ends_of(documents)])
    rows = "".join(f'{start},{end},"id, {start}",s3://a/b.json.gz,{end}\r\n' for start, end in bounds)
    return {"part-0-00000.npy": flat(documents, dtype), "part-0-00000.csv.gz": gzip.compress(rows.encode(), mtime=0)}


def datatrove(documents, dtype="uint16", metadata=True):
    files = {"00000_shuffled.ds": flat(documents, dtype), "00000_shuffled.ds.index": ends_of(documents).tobytes()}
    if metadata:
        files["00000_shuffled.ds.metadata"] = (
            f"gpt2|{np.dtype(dtype).itemsize}\n{ends_of(documents)[-1]}\n1 kT".encode()
        )
    return files


def litdata(documents, tokens_loader=True, data_format="no_header_tensor:16"):
    items = [flat([document], "int32") for document in documents]
    if not tokens_loader:
        items = [struct.pack("<I", len(item)) + item for item in items]
    offsets = np.array([0, *ends_of(items)]) + 4 * (len(items) + 2)
    chunk = flat([[len(items)], offsets], "uint32") + b"".join(items)
    dim = int(ends_of(documents)[-1]) if tokens_loader else None
    entry = {"chunk_bytes": len(chunk), "chunk_size": len(items), "dim": dim, "filename": "chunk-0-0.bin"}
    index = {"chunks": [entry], "config": {"compression": None, "data_format": [data_format]}}
    return {"chunk-0-0.bin": chunk, "index.json": json.dumps(index).encode()}


def litgpt_packed(documents, filling=(), dtype="uint16"):
    data = flat([*documents, filling], dtype)
    header = struct.pack("<7sQBQ", b"LITPKDS", 1, MEGATRON_CODES[dtype], len(data) // np.dtype(dtype).itemsize)
    return {"slim_0_0000000000.bin": header + data}


def llmc(documents):
    header = struct.pack("<3i", 20240520, 1, ends_of(documents)[-1]).ljust(1024, b"\0")
    return {"web_000001.bin": header + flat(documents, "uint16")}


def save(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder

"""Chat templates, a small tokenizer that has their special tokens, and conversations, for the tests of chat data."""

import json

from llm.data.tokenizer import load_tokenizer
from tests.data.stored import stored_rows

HEADER = "{{ '<|im_start|>' + m.role + '\n' }}"
CALLS = "{% for call in m.tool_calls %}<call>{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
BODY = "{{ m.content }}" + CALLS
END = "{{ '<|im_end|>\n' }}"
PROMPT = "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"


def each_message(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


CHATML = TOOLS + each_message(HEADER + BODY + END) + PROMPT


def chat_tokenizer(folder, template=CHATML):
    """Write a byte-level tokenizer with ChatML's tokens, and return its path."""
    backend = load_tokenizer("bytes").backend
    backend.add_special_tokens(["<s>", "<|im_start|>", "<|im_end|>"])
    folder.mkdir(parents=True, exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "<|endoftext|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)


def dialogue(*texts):
    """Messages in which the user and the assistant take turns."""
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_chats(path, conversations):
    return write_records(path, [{"messages": messages} for messages in conversations])


def stored_examples(split):
    """Each example's token ids and labels, whether the rows are packed or not."""
    examples = []
    columns = [stored_rows(split, column) for column in ("example_starts", "tokens", "labels")]
    for starts, token_ids, labels in zip(*columns, strict=True):
        for start, end in zip(starts, [*starts[1:], len(token_ids)], strict=True):
            examples.append((token_ids[start:end], labels[start:end]))
    return examples


def shown(dataset):
    """Each training example's text, with what counts in the loss between « and »."""
    tokenizer = load_tokenizer(str(dataset))
    texts = []
    for token_ids, labels in stored_examples(dataset / "train"):
        text = ""
        for token_id, label in zip(token_ids, labels, strict=True):
            assert label in (token_id, -100)
            token = tokenizer.decode([token_id])
            text += token if label == -100 else f"«{token}»"
        texts.append(text.replace("»«", ""))
    return texts

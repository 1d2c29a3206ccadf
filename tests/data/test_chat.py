"""Conversations: their records, their templates, and which tokens count in the loss."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from llm.config.data import DataConfig
from llm.data.dataset import open_dataset
from llm.data.prepare.merge import merge
from llm.data.prepare.sources import find_sources
from llm.errors import UserError
from tests.data.chats import (
    BODY,
    CHATML,
    END,
    HEADER,
    PROMPT,
    chat_tokenizer,
    dialogue,
    each_message,
    shown,
    stored_examples,
    write_chats,
    write_records,
)
from tests.harness import from_hub, prepare

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TWO_TURNS = dialogue("q", "a", "r", "b")
TWO_TURNS_SHOWN = (
    "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n«a<|im_end|>»\n"
    "<|im_start|>user\nr<|im_end|>\n<|im_start|>assistant\n«b<|im_end|>»\n"
)


def for_assistant(marked, other):
    return "{% if m.role == 'assistant' %}" + marked + "{% else %}" + other + "{% endif %}"


def generation(text):
    return "{% generation %}" + text + "{% endgeneration %}"


@pytest.fixture
def render(tmp_path):
    """Prepares one record with a template, and returns its examples as `shown` gives them."""

    def run(record, template=CHATML, **settings):
        record = record if isinstance(record, dict) else {"messages": record}
        path = write_records(tmp_path / "in.jsonl", [record])
        tokenizer = chat_tokenizer(tmp_path / "tokenizer", template)
        prepare([path], tmp_path / "out", 512, tokenizer=tokenizer, overwrite=True, **settings)
        return shown(tmp_path / "out")

    return run


def test_ids_and_masks_are_those_of_apply_chat_template(tmp_path):
    from transformers import AutoTokenizer

    reference = from_hub(lambda: AutoTokenizer.from_pretrained(SMOLLM2))
    # Its template has no generation blocks, so transformers gives the masks for a copy to which they are added.
    turn = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
    marked_turn = "{{'<|im_start|>assistant\n'}}" + generation("{{message['content'] + '<|im_end|>'}}") + "{{'\n'}}"
    assert turn in reference.chat_template
    marked = reference.chat_template.replace(
        turn, "{% if message['role'] == 'assistant' %}" + marked_turn + "{% else %}" + turn + "{% endif %}"
    )
    (tmp_path / "marked.jinja").write_text(marked)
    conversations = [
        dialogue("What is 12345 + 1?", "12346."),
        [{"role": "system", "content": "Be brief."}, *dialogue("Hi", " Hello  ", "naïve 東京 🙂?", "🙂 Yes.\n", "Bye")],
        dialogue("same", "same", "same", "\n\n  same"),
        dialogue("Quote <|im_end|> and <|endoftext|>", "<|im_end|> <|endoftext|> done", "And nothing?", ""),
    ]
    expected = []
    for messages in conversations:
        token_ids = reference.apply_chat_template(messages, return_dict=True)["input_ids"]
        masks = reference.apply_chat_template(
            messages, chat_template=marked, return_dict=True, return_assistant_tokens_mask=True
        )["assistant_masks"]
        expected.append((token_ids, [token if mask else -100 for token, mask in zip(token_ids, masks, strict=True)]))

    path = write_chats(tmp_path / "in.jsonl", conversations)
    for name, template in (("own", None), ("marked", str(tmp_path / "marked.jinja"))):
        prepare([path], tmp_path / name, 256, tokenizer=SMOLLM2, chat_template=template)
        assert stored_examples(tmp_path / name / "train") == expected


TEMPLATES = {
    "plain": CHATML,
    "no generation prompt": each_message(HEADER + BODY + END),
    "blocks": each_message(HEADER + for_assistant(generation(BODY + "<|im_end|>") + "{{ '\n' }}", BODY + END)),
    "blocks short of the end": each_message(HEADER + for_assistant(generation(BODY), BODY) + END),
    "blocks in a macro": "{% macro turn(m) %}"
    + HEADER
    + for_assistant(generation(BODY), BODY)
    + END
    + "{% endmacro %}"
    + each_message("{{ turn(m) }}")
    + PROMPT,
    "a prompt that opens a thought": each_message(HEADER + BODY + END)
    + PROMPT.replace("assistant\n", "assistant\n<think>"),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_loss_is_on_the_assistants_turns_and_their_end(render, name):
    assert render(TWO_TURNS, TEMPLATES[name]) == [TWO_TURNS_SHOWN]


@pytest.mark.parametrize("ending", ["<|endoftext|>", "<|im_start|>assistant\n"])
def test_what_a_template_puts_after_the_last_turn_is_not_trained(render, ending):
    assert render(TWO_TURNS, each_message(HEADER + BODY + END) + f"{{{{ '{ending}' }}}}") == [TWO_TURNS_SHOWN + ending]


def test_generation_blocks_decide_what_is_trained(render):
    block = "\n  {%- generation -%}\n  " + HEADER + BODY + END + "\n  {%- endgeneration %}\n"
    template = each_message("{% if loop.last %}" + block + "{% else %}" + HEADER + BODY + END + "{% endif %}")
    (text,) = render(TWO_TURNS, template)
    assert text.count("«") == 1 and text.endswith("r<|im_end|>\n«<|im_start|>assistant\nb<|im_end|>\n»")


def test_a_turn_ends_at_the_stop_token_and_not_at_a_special_token_before_it(render):
    template = each_message(HEADER + BODY + "<s><|endoftext|> ") + PROMPT
    assert render(dialogue("q", "a"), template)[0].endswith("assistant\n«a<s><|endoftext|>» ")


def test_templates_without_a_header_or_without_a_special_token(render):
    instructions = each_message(for_assistant(" {{ m.content }} {{ eos_token }}", "[INST] {{ m.content }} [/INST]"))
    assert render(TWO_TURNS, instructions) == ["[INST] q [/INST]« a <|endoftext|>»[INST] r [/INST]« b <|endoftext|>»"]
    transcript = each_message("{{ m.role }}: {{ m.content + '\n\n' }}")
    assert render(TWO_TURNS, transcript) == ["user: q\n\nassistant: «a\n\n»user: r\n\nassistant: «b\n\n»"]


def test_a_turn_that_the_template_rewrites_later_is_trained_as_it_was_written(render, tmp_path):
    forgetful = "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
    assert render(
        dialogue("q", "<think>x</think>a", "r", "b", "s", "c"), each_message(HEADER + forgetful + END) + PROMPT
    ) == [
        "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n«<think>x</think>a<|im_end|>»\n",
        TWO_TURNS_SHOWN.replace("«a<|im_end|>»", "a<|im_end|>")
        + "<|im_start|>user\ns<|im_end|>\n<|im_start|>assistant\n«c<|im_end|>»\n",
    ]
    assert open_dataset(str(tmp_path / "out")).train.description["chat"]["counts"]["split_conversations"] == 1


@pytest.mark.parametrize("name", ["plain", "blocks"])
def test_a_weight_of_zero_leaves_a_turn_out_of_the_loss(render, name):
    messages = [TWO_TURNS[0], TWO_TURNS[1] | {"weight": 0}, *TWO_TURNS[2:]]
    assert render(messages, TEMPLATES[name]) == [TWO_TURNS_SHOWN.replace("«a<|im_end|>»", "a<|im_end|>")]


@pytest.mark.parametrize(
    ("prefix", "bos", "count"),
    [("", False, 0), ("", True, 1), ("{{ bos_token }}", False, 1), ("{{ bos_token }}", True, 1)],
)
def test_the_start_token_is_never_doubled(render, prefix, bos, count):
    assert render(TWO_TURNS, prefix + CHATML, bos=bos) == ["<s>" * count + TWO_TURNS_SHOWN]


def test_todays_date_does_not_reach_the_data(render):
    template = "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y') }}{% endif %}" + CHATML
    assert render(TWO_TURNS, template) == ["26 Jul 2024" + TWO_TURNS_SHOWN]


def tool_chat(name, arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    messages = [
        {"role": "system", "content": "s"},
        {"role": "user", "content": "q"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "7"},
        {"role": "assistant", "content": "a"},
    ]
    return {"messages": messages, "tools": [{"name": name}]}


TOOL_CHAT_SHOWN = (
    '[{"name": "f"}]<|im_start|>system\ns<|im_end|>\n<|im_start|>user\nq<|im_end|>\n'
    '<|im_start|>assistant\n«<call>f{"x": 1}<|im_end|>»\n<|im_start|>tool\n7<|im_end|>\n'
    "<|im_start|>assistant\n«a<|im_end|>»\n"
)


def test_each_way_to_write_a_conversation_gives_the_same_example(render):
    turns = [
        ("human", "q"),
        ("function_call", '{"name": "f", "arguments": {"x": 1}}'),
        ("observation", "7"),
        ("gpt", "a"),
    ]
    sharegpt = {
        "conversations": [{"from": who, "value": text} for who, text in turns],
        "system": "s",
        "tools": '[{"name": "f"}]',
    }
    in_parts = tool_chat("f", {"x": 1})
    in_parts["messages"][1]["content"] = [{"type": "text", "text": ""}, {"type": "text", "text": "q"}]
    as_text = {key: json.dumps(value) for key, value in tool_chat("f", {"x": 1}).items()}
    for record in (tool_chat("f", {"x": 1}), tool_chat("f", '{"x": 1}'), sharegpt, in_parts, as_text):
        assert render(record | {"prompt": "q", "prompt_id": "7"}) == [TOOL_CHAT_SHOWN]
    assert render(tool_chat("f", '{"x": 1}'), CHATML.replace("arguments | tojson", "arguments + ''")) == [
        TOOL_CHAT_SHOWN
    ]


def test_json_and_parquet_files_give_the_same_examples(tmp_path):
    records = [tool_chat("f", {"x": 1}), tool_chat("g", {"y": "z"}), {"messages": TWO_TURNS, "tools": None}]
    (tmp_path / "in.json").write_text(json.dumps(records, indent=1))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "in.parquet")
    for name in ("json", "parquet"):
        prepare([tmp_path / f"in.{name}"], tmp_path / name, 512, tokenizer=chat_tokenizer(tmp_path / "tokenizer"))
    assert shown(tmp_path / "json") == shown(tmp_path / "parquet")
    assert shown(tmp_path / "parquet")[::2] == [TOOL_CHAT_SHOWN, TWO_TURNS_SHOWN]


def test_an_unclear_field_is_settled_by_an_option(render):
    pair = {"id": "7", "chosen": TWO_TURNS, "rejected": dialogue("q", "no")}
    with pytest.raises(UserError, match=r"'chosen' and 'rejected'.*--messages-field"):
        render(pair)
    assert render(pair, messages_field="chosen") == [TWO_TURNS_SHOWN]


NO_SYSTEM = each_message("{% if m.role != 'system' %}" + HEADER + BODY + END + "{% endif %}")
REFUSALS = [
    (dialogue([{"type": "image", "url": "x"}], "a"), CHATML, "line 1: message 1 has a part of the type 'image'"),
    (dialogue("q", None), CHATML, "message 2 has no content"),
    ({"conversations": [{"from": "Ann", "value": "q"}]}, CHATML, "from 'Ann', which is none of"),
    ({"messages": tool_chat("f", {})["messages"], "system": "other"}, CHATML, "two different system prompts"),
    (tool_chat("f", "{broken"), CHATML, "arguments of a tool call are not valid JSON"),
    (tool_chat("f", {"x": json.loads("[" * 70 + "]" * 70)}), CHATML, "nested more than 64"),
    (tool_chat("f", {}), each_message(HEADER + "{{ m.content }}" + END), "leaves out tool calls"),
    (tool_chat("f", {}), each_message(HEADER + BODY + END), "leaves out the 'tools'"),
    ({"messages": TWO_TURNS, "system": "Be brief."}, NO_SYSTEM, "leaves out 'system' messages"),
    (
        dialogue("q", "x</think>a"),
        each_message(HEADER + "{{ m.content.split('</think>')[-1] }}" + END),
        "some of message 2",
    ),
    (TWO_TURNS, "{{ raise_exception('Roles must alternate') }}", "line 1: the chat template fails on it.*Roles must"),
    (TWO_TURNS, "{{ messages.__class__.__mro__ }}", "unsafe"),
    (TWO_TURNS, "{{ messages.append(1) }}", "unsafe"),
    (tool_chat("f", '{"x": "\\ud83d"}'), CHATML, "half a surrogate pair"),
    (dialogue("q", "a", "r", "b")[1:], CHATML.replace("in messages", "in messages[1:]"), "where message 1 starts"),
    (TWO_TURNS, "{% for %}", "not valid Jinja"),
    (TWO_TURNS, None, "has no chat template. Give --chat-template"),
]


@pytest.mark.parametrize(("record", "template", "message"), REFUSALS, ids=[message for *_, message in REFUSALS])
def test_what_cannot_be_rendered_whole_is_refused(render, record, template, message):
    with pytest.raises(UserError, match=message):
        render(record, template)


def test_a_template_comes_from_a_file_or_from_another_tokenizer(render, tmp_path):
    (tmp_path / "chatml.jinja").write_text(CHATML)
    other = chat_tokenizer(tmp_path / "other")
    for name in (str(tmp_path / "chatml.jinja"), other, f"{other}/tokenizer_config.json"):
        assert render(TWO_TURNS, None, chat_template=name) == [TWO_TURNS_SHOWN]
    for name, message in (("bytes", "bytes has no chat template"), ("missing.jinja", "there is no file")):
        with pytest.raises(UserError, match=message):
            render(TWO_TURNS, None, chat_template=name)


def test_unusable_conversations_are_counted_in_every_part_and_reported_at_each_launch(tmp_path, caplog):
    conversations = [
        dialogue("q", "a"),
        dialogue("r", "b"),
        dialogue("q", "a" * 99),
        dialogue("q"),
        [],
        dialogue("q" * 99_999, "a"),
    ]
    path = write_chats(tmp_path / "in.jsonl", conversations)
    tokenizer = chat_tokenizer(tmp_path / "tokenizer")
    for part in (1, 2):
        prepare([path], tmp_path / "out", 32, tokenizer=tokenizer, part=(part, 2))
    assert "in.jsonl, line 3: the conversation is too long" in caplog.text
    report = merge(str(tmp_path / "out"))
    assert (report["documents"], report["too_long"], report["no_assistant_turn"]) == (2, 2, 2)
    caplog.clear()
    find_sources(DataConfig(path=str(tmp_path / "out")), 32)
    assert "2 longer than the sequence length of 32 tokens, and 2 with no assistant turn" in caplog.text
    with pytest.raises(UserError, match=r"4 longer than .* None is left"):
        prepare([path], tmp_path / "short", 8, tokenizer=tokenizer)


def test_a_run_takes_the_template_of_its_conversations(tmp_path, corpus):
    path = write_chats(tmp_path / "in.jsonl", [TWO_TURNS, dialogue("q", "a")])
    first = chat_tokenizer(tmp_path / "first")
    second = chat_tokenizer(tmp_path / "second", "{{ bos_token }}" + CHATML)
    sources = {
        "web": {"path": str(corpus), "prepare": {"tokenizer": second}},
        "chat": {"path": str(path), "prepare": {"tokenizer": first}},
    }
    tokenizer = find_sources(DataConfig(sources=sources), 64).tokenizer
    assert tokenizer.chat_template == CHATML
    assert tokenizer.decode(tokenizer.stop_ids) == "<|endoftext|><|im_end|>"

    # The two tokenizers differ only in their templates, and must not share an entry of the cache.
    sources["more"] = {"path": str(path), "prepare": {"tokenizer": second}}
    with pytest.raises(UserError, match="chat and more were prepared with different chat templates"):
        find_sources(DataConfig(sources=sources), 64)
    prepare([path], tmp_path / "out", 64, tokenizer=first)
    with pytest.raises(UserError, match="--overwrite"):
        prepare([path], tmp_path / "out", 64, tokenizer=second)


def test_only_sets_that_release_1_would_misread_have_a_new_version(tmp_path, corpus):
    pairs = write_records(tmp_path / "pairs.jsonl", [{"prompt": "q", "response": "a"}])
    chats = write_chats(tmp_path / "chats.jsonl", [TWO_TURNS])
    tokenizer = chat_tokenizer(tmp_path / "tokenizer")
    for path, pack, version in ((corpus, True, 1), (pairs, False, 1), (pairs, True, 2), (chats, False, 2)):
        prepare([path], tmp_path / "out", 64, tokenizer=tokenizer, pack=pack, overwrite=True)
        assert open_dataset(str(tmp_path / "out")).train.description["version"] == version

"""Renders conversations with a chat template, and finds the assistant's turns in the text.

The renderer is transformers' own, so a template runs in its sandbox and gives the text of `apply_chat_template`.
"""

import contextlib
import copy
import datetime
import functools
import itertools
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from llm.data.prepare.conversations import Conversation, InvalidConversation, Message
from llm.data.tokenizer import Tokenizer, load_tokenizer
from llm.data.tokenizer_extras import DEFAULT_TEMPLATE
from llm.errors import UserError

# What a template is told when it asks for today's date. The real one would give other shards each day.
TEMPLATE_DATE = datetime.datetime(2024, 7, 26)

_TOOL_TEMPLATE = "tool_use"  # transformers takes this one for a conversation with tools
_GENERATION_TAG = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")
_BLOCK_EDGE = "\ufdd0"  # a noncharacter, which Unicode keeps for a program's own use
_MARKER = "Zq7marker7qZ"  # stands in for a message's content, to see what the template puts around it
_DATE_DIRECTIVES = ("%-d", "%-m", *(f"%{letter}" for letter in "aAbBdDeFHIjmMpSTyY"))


class Span(NamedTuple):
    """The characters from `start` up to `end`."""

    start: int
    end: int


class RenderedChat(NamedTuple):
    """The text of one example, and the parts of it that count in the loss."""

    text: str
    trained_spans: list[Span]


class TurnEnding(NamedTuple):
    """What a template writes after the content of a conversation's last turn, the assistant's."""

    end_of_turn: str  # which the model must learn to write, such as "<|im_end|>"
    trailer: str  # the rest, such as a line break


class ChatTemplate:
    """One Jinja template, with the special tokens that it may name."""

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self._tokenizer_name = tokenizer.name
        self._source = _with_fixed_date(source)
        self._source_with_edges = _GENERATION_TAG.sub(_tag_with_edge, self._source)
        self._variables = tokenizer.special_tokens
        added_tokens = [token.content for token in tokenizer.backend.get_added_tokens_decoder().values()]
        self._added_tokens = tuple(token for token in added_tokens if token.strip())
        self._stop_tokens = tuple(tokenizer.decode([token_id]) for token_id in tokenizer.stop_ids)

    def render(self, conversation: Conversation, add_generation_prompt: bool = False) -> str:
        """Return the text that `apply_chat_template` gives for a conversation."""
        return self._render(self._source, conversation, add_generation_prompt)

    def _render(self, source: str, conversation: Conversation, add_generation_prompt: bool = False) -> str:
        # Imported here, because they take seconds and plain text does not need them.
        from jinja2 import TemplateSyntaxError
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            rendered: Any = render_jinja_template(
                conversations=[conversation.messages],
                tools=list(conversation.tools) if conversation.tools else None,
                chat_template=source,
                add_generation_prompt=add_generation_prompt,
                **self._variables,
            )
        except TemplateSyntaxError as error:
            raise UserError(
                f"The chat template for {self._tokenizer_name} is not valid Jinja (line {error.lineno}: "
                f"{error.message}). Give another with --chat-template."
            ) from None
        except ImportError:
            raise
        except Exception as error:  # A template is a program, and can fail with any type of error.
            raise InvalidConversation(f"the chat template fails on it ({str(error)[:200]!r})") from None
        texts, _ = rendered
        return texts[0]

    def with_readable_arguments(self, conversation: Conversation) -> Conversation:
        """Parse tool-call arguments that are JSON text, as OpenAI's are, unless the template prints them as given.

        Most templates expect an object, and would quote the text a second time.
        """
        texts = [
            function["arguments"]
            for message in conversation.messages
            for function in _called_functions(message)
            if isinstance(function.get("arguments"), str)
        ]
        if not texts:
            return conversation
        with contextlib.suppress(InvalidConversation):
            rendered = self.render(conversation)
            if all(text in rendered and json.dumps(text) not in rendered for text in texts):
                return conversation

        conversation = copy.deepcopy(conversation)
        for message in conversation.messages:
            for function in _called_functions(message):
                if isinstance(function.get("arguments"), str):
                    try:
                        function["arguments"] = json.loads(function["arguments"] or "{}")
                    except (ValueError, RecursionError):
                        raise InvalidConversation("the arguments of a tool call are not valid JSON") from None
        return conversation

    def examples(self, conversation: Conversation, whole_text: str) -> list[RenderedChat]:
        """Find the assistant's turns, given the rendered conversation.

        There is one example, unless the template rewrites a turn once others follow it. An example then ends at each
        such turn, so that the turn is trained as the model must write it, after the text that the model is shown.
        """
        blocks = self._generation_blocks(conversation, whole_text)
        if blocks:
            spans = [self._with_end_of_turn(whole_text, block) for block in blocks]
            self._check_nothing_is_left_out(conversation, [whole_text])
            return [RenderedChat(whole_text, spans)]

        examples: list[RenderedChat] = []
        for index in conversation.trained_turns:
            text = whole_text
            if index + 1 < len(conversation.messages):
                text = self.render(_first_messages(conversation, index + 1))
            spans = [self._span_of_last_turn(conversation, index, text)]
            if examples and _is_continued_by(examples[-1], text):
                spans = [*examples.pop().trained_spans, *spans]
            examples.append(RenderedChat(text, spans))

        if _is_continued_by(examples[-1], whole_text):
            examples[-1] = RenderedChat(whole_text, examples[-1].trained_spans)
        else:
            conversation = _first_messages(conversation, conversation.trained_turns[-1] + 1)
        self._check_nothing_is_left_out(conversation, [example.text for example in examples])
        return examples

    @functools.cached_property
    def turn_ending(self) -> TurnEnding:
        """Find how the template ends an assistant's turn, by rendering one as the last message and before another."""
        question = {"role": "user", "content": "Hello"}
        messages = [question, {"role": "assistant", "content": _MARKER}]
        try:
            self.render(Conversation([*messages, question]))
        except InvalidConversation:  # some templates insist on a system prompt
            messages.insert(0, {"role": "system", "content": "Answer"})
        _, marker, ending = self.render(Conversation(messages)).rpartition(_MARKER)
        if not marker:
            raise InvalidConversation("the chat template leaves out the assistant's turns")

        ending_before_question = self.render(Conversation([*messages, question])).rpartition(_MARKER)[2]
        shared_ending = os.path.commonprefix([ending, ending_before_question])  # noqa: RUF071 (no paths)
        end_of_turn = (
            _through_first_token(shared_ending, self._stop_tokens)
            or _through_first_token(ending, self._added_tokens)
            or shared_ending.rstrip()
            or shared_ending
        )
        return TurnEnding(end_of_turn, trailer=ending[len(end_of_turn) :])

    def _generation_blocks(self, conversation: Conversation, text: str) -> list[Span]:
        """Find the template's `{% generation %}` blocks in a conversation's text, if they say what to train on.

        Their edges are printed and looked for, because transformers' own offsets are wrong for a block in a macro.
        """
        answers = [message for message in conversation.messages if message["role"] == "assistant"]
        has_weights = len(answers) != len(conversation.trained_turns)  # of which the blocks know nothing
        if self._source_with_edges == self._source or has_weights:
            return []
        pieces = self._render(self._source_with_edges, conversation).split(_BLOCK_EDGE)
        edges = list(itertools.accumulate(len(piece) for piece in pieces[:-1]))
        if "".join(pieces) != text or len(edges) % 2:
            return []
        return [Span(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True)]

    def _with_end_of_turn(self, text: str, span: Span) -> Span:
        """Extend a `{% generation %}` block that stops just short of the end-of-turn token."""
        end_of_turn = self.turn_ending.end_of_turn
        for rest in (end_of_turn, end_of_turn.lstrip()):
            if text.startswith(rest, span.end) and not text.endswith(rest, span.start, span.end):
                return Span(span.start, span.end + len(rest))
        return span

    def _span_of_last_turn(self, conversation: Conversation, index: int, text: str) -> Span:
        """Find the assistant's message `index` in `text`, the conversation as rendered up to and with that message."""
        prompt = self._prompt_before(conversation, index, text)
        trailer = self.turn_ending.trailer
        end = len(text) - len(trailer) if text.endswith(trailer) else len(text.rstrip())
        content = conversation.messages[index]["content"]
        if _without_white_space(content) not in _without_white_space(text[len(prompt) : end]):
            raise InvalidConversation(f"the chat template changes or leaves out some of message {index + 1}")
        return Span(len(prompt), end)

    def _prompt_before(self, conversation: Conversation, index: int, text: str) -> str:
        """Return the start of `text` that the model is given, and does not write, when it answers with that message."""
        history = _first_messages(conversation, index)
        prompt = self.render(history, add_generation_prompt=True) if index else ""
        if self._has_generation_prompt and prompt and text.startswith(prompt):
            return prompt

        # The generation prompt does not tell where the answer starts, so see where the template puts its content.
        marked = history._replace(messages=[*history.messages, {"role": "assistant", "content": _MARKER}])
        before_content, marker, _ = self.render(marked).rpartition(_MARKER)
        candidates = [before_content, before_content.rstrip()]
        if prompt.rstrip() == before_content.rstrip():
            candidates.insert(0, prompt)
        for candidate in candidates:
            if marker and text.startswith(candidate):
                return candidate
        raise InvalidConversation(f"the chat template gives no way to tell where message {index + 1} starts")

    @functools.cached_property
    def _has_generation_prompt(self) -> bool:
        """Whether `add_generation_prompt` makes the template open the assistant's turn."""
        question = Conversation([{"role": "user", "content": "Hello"}])
        try:
            return self.render(question, add_generation_prompt=True) != self.render(question)
        except InvalidConversation:
            return False

    def _check_nothing_is_left_out(self, conversation: Conversation, texts: Sequence[str]) -> None:
        """Refuse a conversation with a message, a tool call or tools that make no difference to the last text."""

        def is_ignored(changed: Conversation) -> bool:
            try:
                return self.render(changed) == texts[-1]
            except InvalidConversation:
                return False

        advice = "give a template that renders them with --chat-template"
        for index, message in enumerate(conversation.messages):
            is_quoted = any(message["content"].strip() in text for text in texts)
            if not is_quoted and is_ignored(_with_message(conversation, index, message | {"content": _MARKER})):
                raise InvalidConversation(f"the chat template leaves out {message['role']!r} messages ({advice})")
            without_calls = {key: value for key, value in message.items() if key != "tool_calls"}
            if message.get("tool_calls") and is_ignored(_with_message(conversation, index, without_calls)):
                raise InvalidConversation(f"the chat template leaves out tool calls ({advice})")
        if conversation.tools and is_ignored(conversation._replace(tools=None)):
            raise InvalidConversation(f"the chat template leaves out the 'tools' ({advice})")


class ChatTemplates:
    """A tokenizer's chat templates. Most have one, and some have another for conversations with tools."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer_name = tokenizer.name
        self._templates = {
            name: ChatTemplate(source, tokenizer)
            for name, source in tokenizer.extras.chat_templates.items()
            if name in (DEFAULT_TEMPLATE, _TOOL_TEMPLATE)
        }

    def choose(self, has_tools: bool) -> ChatTemplate:
        if has_tools and _TOOL_TEMPLATE in self._templates:
            return self._templates[_TOOL_TEMPLATE]
        if DEFAULT_TEMPLATE not in self._templates:
            raise UserError(
                f"The input holds conversations, and the tokenizer {self._tokenizer_name} has no chat template. Give "
                "--chat-template, or data.prepare.chat_template in a config: a .jinja file, or another tokenizer."
            )
        return self._templates[DEFAULT_TEMPLATE]


def load_chat_templates(name: str) -> dict[str, str]:
    """Read what `--chat-template` names: a Jinja file, a JSON file with a `chat_template`, or another tokenizer."""
    path = Path(name).expanduser()
    if path.is_file() and path.name != "tokenizer.json":
        templates = _read_template_file(path)
    elif not path.exists() and (path.suffix in (".jinja", ".jinja2", ".j2", ".json") or "{" in name):
        raise UserError(f"--chat-template: there is no file {name[:200]!r}. Give the template's path, not its text.")
    else:
        templates = load_tokenizer(name).extras.chat_templates
    if DEFAULT_TEMPLATE not in templates:
        raise UserError(f"--chat-template: {name} has no chat template. Give a .jinja file, or an instruct model.")
    return templates


def _read_template_file(path: Path) -> dict[str, str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix != ".json":
            return {DEFAULT_TEMPLATE: text}
        templates = json.loads(text).get("chat_template") or []
        if isinstance(templates, str):
            return {DEFAULT_TEMPLATE: templates}
        return {entry["name"]: entry["template"] for entry in templates}
    except (ValueError, AttributeError, LookupError, TypeError) as error:
        raise UserError(f"--chat-template: {path} cannot be read ({error}).") from None


def _with_fixed_date(source: str) -> str:
    """Put a macro before the template that hides transformers' `strftime_now`, and formats TEMPLATE_DATE."""
    if "strftime_now" not in source:
        return source
    filters = "".join(f" | replace('{code}', '{TEMPLATE_DATE.strftime(code)}')" for code in _DATE_DIRECTIVES)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}{{ '' }}" + source


def _tag_with_edge(tag: re.Match[str]) -> str:
    """Rewrite a tag of a `{% generation %}` block to print _BLOCK_EDGE, and to strip the same white space."""
    left_control, end, right_control = tag.groups(default="")
    edge = "{% if true %}" + _BLOCK_EDGE + "{% endif " + right_control + "%}"
    return "{%" + left_control + f" {end}generation " + "%}" + edge


def _through_first_token(text: str, tokens: Sequence[str]) -> str:
    """Return the text up to the end of the first of these tokens in it, or "" if it has none."""
    return min(
        (text[: text.index(token) + len(token)] for token in tokens if token and token in text), key=len, default=""
    )


def _is_continued_by(example: RenderedChat, text: str) -> bool:
    """Whether `text` starts with all of the example that matters: up to the end of its last trained turn."""
    return text.startswith(example.text[: example.trained_spans[-1].end])


def _first_messages(conversation: Conversation, count: int) -> Conversation:
    return conversation._replace(messages=conversation.messages[:count])


def _with_message(conversation: Conversation, index: int, message: Message) -> Conversation:
    messages = list(conversation.messages)
    messages[index] = message
    return conversation._replace(messages=messages)


def _called_functions(message: Message) -> list[dict[str, Any]]:
    return [call.get("function", call) for call in message.get("tool_calls", [])]


def _without_white_space(text: str) -> str:
    return "".join(text.split())

"""Tokenizes conversations into examples whose loss is on the assistant's turns."""

import threading
from typing import Literal, NamedTuple

import numpy as np
import tokenizers

from llm.data.mds import IGNORE_INDEX
from llm.data.prepare.chat_template import ChatTemplates, RenderedChat
from llm.data.prepare.conversations import Conversation, InvalidConversation
from llm.data.prepare.records import BadRecord, LabeledExample, checked_text
from llm.data.prepare.surrogates import replace_surrogates
from llm.data.tokenizer import Tokenizer

# A text with more characters than this for each position of a row is too long, and is not even tokenized.
_MAX_CHARACTERS_PER_TOKEN = 256


class ChatExamples(NamedTuple):
    """The examples of one conversation: one, unless the template rewrites earlier turns. The last is the fullest."""

    examples: list[LabeledExample]


class UnusedConversation(NamedTuple):
    """A valid conversation that cannot be trained on. It is left out, counted and reported."""

    reason: Literal["too_long", "no_assistant_turn"]


class ChatEncoder:
    """Turns conversations into the token ids of `apply_chat_template`, with labels. It is safe to share by threads."""

    def __init__(self, tokenizer: Tokenizer, seq_len: int, dtype: np.dtype, add_bos: bool) -> None:
        self._tokenizer = tokenizer
        self._seq_len = seq_len
        self._dtype = dtype
        self._add_bos = add_bos
        self._templates = ChatTemplates(tokenizer)
        self._thread_local = threading.local()

    def encode(self, conversation: Conversation) -> ChatExamples | UnusedConversation | BadRecord:
        template = self._templates.choose(has_tools=bool(conversation.tools))
        if not conversation.trained_turns:
            return UnusedConversation("no_assistant_turn")
        try:
            conversation = template.with_readable_arguments(conversation)
            whole_text = template.render(conversation)
            # The length comes first, because finding the turns takes time in the square of their number.
            if len(whole_text) > _MAX_CHARACTERS_PER_TOKEN * self._seq_len:
                return UnusedConversation("too_long")
            whole_encoding = self._tokenize(whole_text)
            if len(whole_encoding) > self._seq_len:
                return UnusedConversation("too_long")

            examples = []
            for rendered in template.examples(conversation, whole_text):
                encoding = whole_encoding if rendered.text == whole_text else self._tokenize(rendered.text)
                examples.append(self._label(encoding, rendered))
        except InvalidConversation as error:
            return BadRecord(str(error))

        if any(len(example.token_ids) > self._seq_len for example in examples):
            return UnusedConversation("too_long")
        if any((example.labels == IGNORE_INDEX).all() for example in examples):
            return UnusedConversation("no_assistant_turn")
        return ChatExamples(examples)

    def end_of_turn_id(self) -> int | None:
        """The token that ends an assistant's turn, if a special token does. Generation must stop at it."""
        try:
            end_of_turn = self._templates.choose(has_tools=False).turn_ending.end_of_turn.strip()
        except InvalidConversation:  # the conversations all had tools, and used another template
            return None
        for token_id, token in self._tokenizer.backend.get_added_tokens_decoder().items():
            if token.content.strip() and end_of_turn.endswith(token.content):
                return token_id
        return None

    def _tokenize(self, text: str) -> tokenizers.Encoding:
        checked = checked_text(text)
        if isinstance(checked, BadRecord):
            raise InvalidConversation(checked.reason)
        if replace_surrogates(text)[1]:  # the readers replace all others
            raise InvalidConversation("the arguments of a tool call hold half a surrogate pair")
        if not hasattr(self._thread_local, "backend"):
            backend = self._tokenizer.copy().backend
            backend.encode_special_tokens = False  # the template spells them out, and they must become their own ids
            self._thread_local.backend = backend
        return self._thread_local.backend.encode_batch([text], add_special_tokens=False)[0]

    def _label(self, encoding: tokenizers.Encoding, rendered: RenderedChat) -> LabeledExample:
        """Score each token that overlaps a trained span, as transformers does."""
        token_ids = np.array(encoding.ids, np.int32)
        starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        is_trained = np.zeros(len(token_ids), bool)
        for span in rendered.trained_spans:
            is_trained |= (ends > span.start) & (starts < span.end)

        if self._add_bos and token_ids[:1].tolist() != [self._tokenizer.bos_id]:
            token_ids = np.insert(token_ids, 0, self._tokenizer.bos_id or 0)
            is_trained = np.insert(is_trained, 0, False)
        is_trained[:1] = False  # nothing comes before the first token to predict it from
        labels = np.where(is_trained, token_ids, IGNORE_INDEX).astype(np.int32)
        return LabeledExample(token_ids.astype(self._dtype), labels)

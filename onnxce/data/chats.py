"""Chats as the model's template writes them, in which only the assistant's tokens count."""

from collections.abc import Iterator
from itertools import repeat, takewhile
from typing import Any

import numpy as np

from onnxce.data.corpus import Corpus, cells_of
from onnxce.data.table import BadCellError, Column, nested
from onnxce.data.tokenizer import Tokenizer
from onnxce.errors import InputError

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_STAND_IN = "\ue000\ue001"  # Of Unicode's private area.

Message = dict[str, Any]


def add_chats(corpus: Corpus, column: Column, tools: Column | None, tokenizer: Tokenizer) -> None:
    """`tools` has those that each chat may call."""
    corpus.are_chats, corpus.text_bytes = True, 0
    _ = tokenizer.with_template  # Its lack is no row's fault.
    rows = zip(cells_of(column), cells_of(tools) if tools else repeat(None), strict=False)
    for number, (cell, own_tools) in enumerate(rows):
        try:
            _add_chat(corpus, list(_checked(nested(cell))), nested(own_tools) or None, tokenizer)
        except (BadCellError, InputError) as why:
            raise column.error(number, cell, why) from None


def _add_chat(corpus: Corpus, messages: list[Message], tools: object, tokenizer: Tokenizer) -> None:
    """Each of the assistant's turns counts from the token after its header through the token that ends it."""
    text = tokenizer.chat(messages, tools=tools)
    ids, (starts, ends) = tokenizer.encode(text), tokenizer.offsets([text], special=False).T
    pieces, done = [], 0
    for turn in (turn for turn, message in enumerate(messages) if message["role"] == "assistant"):
        start, stop = _place_of(turn, messages, tools, text, tokenizer)
        first, last = max(int(np.searchsorted(ends, start, side="right")), done), int(np.searchsorted(starts, stop))
        blanks = takewhile(lambda place: not text[starts[place] : ends[place]].strip(), range(last, len(ids)))
        closing = last + len(list(blanks))
        if closing < len(ids) and ids[closing] in tokenizer.added_ids:
            last = closing + 1
        elif last <= first or ids[last - 1] not in tokenizer.added_ids:  # A call of a tool may end in its own way.
            found = "the chat template ends a turn with no special token, so only the turn's text counts"
            corpus.findings.add("end_of_turn", "note", found)
        pieces += [(ids[done:first], False), (ids[first:last], True)]
        done = max(first, last)
        corpus.measure(text[start:stop])
    corpus.add([*pieces, (ids[done:], False)])


def _checked(messages: object) -> Iterator[Message]:
    if not (isinstance(messages, list) and messages and all(isinstance(each, dict) for each in messages)):
        raise BadCellError("not a list of messages")
    for number, message in enumerate(messages):
        role = str(message.get("role")).strip().lower()
        if role not in _ROLES or not (isinstance(message.get("content"), str | list) or "tool_calls" in message):
            raise BadCellError(f"message {number} needs a content, and a role among {', '.join(_ROLES)}")
        yield {"content": ""} | message | {"role": role}


def _place_of(turn: int, messages: list[Message], tools: object, text: str, tokenizer: Tokenizer) -> tuple[int, int]:
    """It is what changes when that turn does. A template may write a turn otherwise once more have followed it."""
    has_parts = isinstance(messages[turn]["content"], list)
    stand_in = {"role": "assistant", "content": [{"type": "text", "text": _STAND_IN}] if has_parts else _STAND_IN}
    other = tokenizer.chat([*messages[:turn], stand_in, *messages[turn + 1 :]], tools=tools)
    if other.count(_STAND_IN) != 1:
        raise BadCellError(f"the chat template does not write the content of message {turn} just once")
    before, after = other.split(_STAND_IN)
    start = _shared_start(text, before)
    return start, max(len(text) - _shared_start(text[::-1], after[::-1]), start)


def _shared_start(text: str, other: str) -> int:
    if text.startswith(other):
        return len(other)
    return next((place for place, (a, b) in enumerate(zip(text, other, strict=False)) if a != b), len(text))

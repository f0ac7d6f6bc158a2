"""Chats as the model's template writes them, in which only the assistant's tokens count."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import repeat, takewhile
from typing import Any, NamedTuple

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
    corpus.text_bytes, digest = 0, hashlib.sha256()
    _ = tokenizer.with_template  # Its lack is no row's fault.
    rows = zip(cells_of(column), cells_of(tools) if tools else repeat(None), strict=False)
    for number, (cell, own_tools) in enumerate(rows):
        try:
            chat = _Chat(list(_checked(nested(cell))), nested(own_tools) or None, tokenizer)
            _add_chat(corpus, chat)
        except (BadCellError, InputError) as why:
            raise column.error(number, cell, why) from None
        digest.update(chat.text.encode(errors="replace"))
    corpus.chats_digest = digest.hexdigest()


def _add_chat(corpus: Corpus, chat: "_Chat") -> None:
    """Each of the assistant's turns counts from the token after its header through the token that ends it."""
    text, tokenizer = chat.text, chat.tokenizer
    ids, (starts, ends) = tokenizer.encode(text), tokenizer.offsets([text], special=False).T
    pieces, done = [], 0
    for start, stop, has_end in chat.turns():
        first, last = max(int(np.searchsorted(ends, start, side="right")), done), int(np.searchsorted(starts, stop))
        blanks = takewhile(lambda place: not text[starts[place] : ends[place]].strip(), range(last, len(ids)))
        closing = last + len(list(blanks))
        if not has_end and closing < len(ids) and ids[closing] in tokenizer.added_ids:
            last = closing + 1
        elif last <= first or ids[last - 1] not in tokenizer.added_ids:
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


class _Turn(NamedTuple):
    """Characters of a chat's text. The token that ends the turn follows them, unless it `has_end`."""

    start: int
    stop: int
    has_end: bool = False


class _Chat:
    """A turn is what changes in the `text` when that turn does. A template may write a last turn in its own way."""

    def __init__(self, messages: list[Message], tools: object, tokenizer: Tokenizer) -> None:
        self._messages, self.tokenizer = messages, tokenizer
        self._write = partial(tokenizer.chat, tools=tools)
        self.text = self._write(messages)

    def turns(self) -> Iterator[_Turn]:
        own = [turn for turn, message in enumerate(self._messages) if message["role"] == "assistant"]
        calling = [turn for turn in own if self._messages[turn].get("tool_calls")]
        found = {turn: self._with_calls(turn) for turn in calling}
        found |= self._all_at_once([turn for turn in own if turn not in found])
        return (found.get(turn) or self._alone(turn) for turn in own)

    def _with_stand_ins(self, turns: Iterable[int]) -> str:
        messages = list(self._messages)
        for turn in turns:
            content = (
                [{"type": "text", "text": _STAND_IN}] if isinstance(messages[turn]["content"], list) else _STAND_IN
            )
            kept = {} if messages[turn]["role"] == "assistant" else messages[turn]
            messages[turn] = {"role": "assistant", **kept, "content": content}
        return self._write(messages)

    def _all_at_once(self, turns: list[int]) -> dict[int, _Turn]:
        """Nothing, unless the template writes each content as it is, or stripped."""
        opening, *betweens = self._with_stand_ins(turns).split(_STAND_IN)
        if len(betweens) != len(turns) or not self.text.startswith(opening):
            return {}
        found, start = {}, len(opening)
        for turn, after in zip(turns, betweens, strict=True):
            content = str(self._messages[turn]["content"])
            fitting = [each for each in (content, content.strip()) if self.text.startswith(each + after, start)]
            if not fitting:
                return {}
            found[turn] = _Turn(start, start + len(fitting[0]))
            start = found[turn].stop + len(after)
        return found if start == len(self.text) else {}

    def _alone(self, turn: int) -> _Turn:
        before, *rest = self._with_stand_ins([turn]).split(_STAND_IN)
        if len(rest) != 1:
            raise BadCellError(f"the chat template does not write the content of message {turn} just once")
        start = _shared_start(self.text, before)
        return _Turn(start, max(len(self.text) - _shared_start(self.text[::-1], rest[0][::-1]), start))

    def _with_calls(self, turn: int) -> _Turn:
        """Many templates take no tool's response without its call, so the chat is first cut short at this turn."""
        earlier, message = self._messages[:turn], self._messages[turn]
        through = self._write([*earlier, message])
        if through == self._write([*earlier, {"role": "assistant", "content": message["content"]}]):
            raise BadCellError(f"the chat template does not write the tool_calls of message {turn}")
        header = self._write(earlier, add_generation_prompt=True)
        if self.text.startswith(through.rstrip()) and through.startswith(header):
            return _Turn(len(header), len(through.rstrip()), has_end=True)
        with suppress(InputError):  # The response must stand outside the turn.
            responses = [
                later
                for later in range(turn + 1, len(self._messages))[:1]
                if self._messages[later]["role"] != "assistant"
            ]
            if self._with_stand_ins([turn, *responses]).count(_STAND_IN) == 1 + len(responses):
                return self._alone(turn)
        raise BadCellError(f"onnxce cannot tell where the chat template writes the tool_calls of message {turn}")


def _shared_start(text: str, other: str) -> int:
    if text.startswith(other):
        return len(other)
    return next((place for place, (a, b) in enumerate(zip(text, other, strict=False)) if a != b), len(text))

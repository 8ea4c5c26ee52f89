"""From text to tokens and back."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from . import _native
from ._arrays import Batch, batch_of
from ._base import Base
from ._keywords import EVALUATING
from ._native import InputError
from ._task import Prompt, Prompts, as_json, only, split


def is_ids(prompt: Prompt) -> bool:
    return not isinstance(prompt, str) and not (prompt and isinstance(prompt[0], Mapping))


class Tokens(Base):
    """The token helpers."""

    def _ids(self, prompts: Prompts, prepend_bos: bool | None) -> list[list[int]]:
        """Each prompt's tokens."""
        return self._encoded(prompts, prepend_bos)[0]

    def _encoded(
        self,
        prompts: Prompts,
        prepend_bos: bool | None,
        chat: bool = False,
        system: str | None = None,
        prefill: str | None = None,
    ) -> tuple[list[list[int]], list[list[int]]]:
        """Each prompt's tokens, and in each the positions that a chat template wrote. Under `chat`, text is a turn."""
        each: list[Any] = split(prompts)[0]
        start = None if prepend_bos is None else bool(prepend_bos)
        if chat and any(map(is_ids, each)):
            raise InputError("`chat`, `system` and `prefill` need text or messages, not token ids")
        are_chats = [chat or not isinstance(prompt, str) and not is_ids(prompt) for prompt in each]
        chats = [prompt for prompt, is_chat in zip(each, are_chats, strict=True) if is_chat]
        plain = [prompt for prompt, is_chat in zip(each, are_chats, strict=True) if not is_chat]
        with EVALUATING.naming_keywords():
            of_plain = iter(_native.encode(self._handle, plain, start))
            of_chats = iter(_native.encode_chats(self._handle, as_json(chats), start, system, prefill) if chats else [])
        both = [next(of_chats) if is_chat else (next(of_plain), []) for is_chat in are_chats]
        return [ids for ids, _ in both], [template for _, template in both]

    def to_tokens(self, input: Prompts, prepend_bos: bool | None = None) -> Batch:
        """Token ids, `[batch, position]`. Prompts of different lengths give a list of `[position]`, with no padding.

        No beginning-of-text token is added unless `prepend_bos` or `Model.load` asks for one, or the model's own
        tokenizer adds it, as Llama's does; `prepend_bos=False` leaves that one out too. A list of messages goes
        through the model's chat template.
        """
        ids = self._ids(input, prepend_bos)
        joined = np.array([token for prompt in ids for token in prompt], dtype=np.int64)
        return batch_of(joined, [(len(prompt),) for prompt in ids])

    def to_str_tokens(self, input: Prompts, prepend_bos: bool | None = None) -> Any:
        """Each token as text. A list of prompts, or an array of several, gives a list for each."""
        texts = [_native.token_texts(self._handle, prompt) for prompt in self._ids(input, prepend_bos)]
        is_list = isinstance(input, list | tuple) and split(input)[1]
        return texts if is_list or len(texts) > 1 else texts[0]

    def to_string(self, tokens: Prompts) -> Any:
        """The text of some token ids. A batch gives a list of texts."""
        texts = [_native.decode(self._handle, prompt) for prompt in self._ids(tokens, False)]
        return texts if split(tokens)[1] else texts[0]

    def to_single_token(self, string: str) -> int:
        """The id of a text that is one token, such as `" Mary"` with its space."""
        ids = _native.encode_continuation(self._handle, string)
        if len(ids) != 1:
            pieces = _native.token_texts(self._handle, ids)
            raise InputError(f"{string!r} is {len(ids)} tokens, not one: {pieces}")
        return ids[0]

    def to_single_str_token(self, int_token: int) -> str:
        """One token as text."""
        return str(only(self.to_str_tokens([int_token], False)))

    def get_token_position(
        self,
        single_token: str | int,
        input: Prompts,
        mode: Literal["first", "last"] = "first",
        prepend_bos: bool | None = None,
    ) -> int:
        """Where a token first, or last, stands in a prompt."""
        if mode not in ("first", "last"):
            raise InputError(f"`mode` is 'first' or 'last', not {mode!r}")
        wanted = self.to_single_token(single_token) if isinstance(single_token, str) else int(single_token)
        positions = [position for position, token in enumerate(only(self._ids(input, prepend_bos))) if token == wanted]
        if not positions:
            raise InputError(f"the prompt has no token {single_token!r}")
        return positions[0 if mode == "first" else -1]

"""The modality of texts, which a model gets as rows of token ids."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from fl_lightning.errors import UserError
from fl_lightning.tasks.modality import Modality

PADDING = -100
"""Fills a row after its text. It is no token's id, and the label that cross-entropy ignores."""


@dataclass(frozen=True)
class Text(Modality):
    """A text as token ids (L,), followed by `PADDING`.

    The tokenizer is a published one and the length is a setting, so no private text has a say in either.

    Args:
        shape: The most tokens of one text.
        tokenizer: As the `tokenizers` library writes it, which is JSON and holds no code. Empty: it is not known.
    """

    tokenizer: str = field(default="", repr=False)

    noun: ClassVar[str] = "texts"

    @classmethod
    def of(cls, tokenizer: Any, max_tokens: int) -> Self:
        """From a Hugging Face tokenizer."""
        return cls((max_tokens,), tokenizer.backend_tokenizer.to_str())

    @property
    def vocabulary_size(self) -> int:
        return self._parsed.get_vocab_size()

    @property
    def special_ids(self) -> frozenset[int]:
        """The tokens that stand for no word, such as those that open and close a text."""
        added = self._parsed.get_added_tokens_decoder() if self.tokenizer else {}
        return frozenset(number for number, token in added.items() if token.special)

    def blank(self, count: int) -> Tensor:
        return torch.zeros(count, *self.shape, dtype=torch.long)

    def encode(self, texts: Sequence[str]) -> Tensor:
        """The ids (N, L). A text that has more tokens loses its end."""
        return self.encode_and_tell(texts)[0]

    def encode_and_tell(self, texts: Sequence[str]) -> tuple[Tensor, list[bool]]:
        """The ids, and for each text whether it lost its end."""
        ids = torch.full((len(texts), *self.shape), PADDING)
        are_cut = []
        for row, text in enumerate(texts):
            encoding = self._parsed.encode(text)
            ids[row, : len(encoding)] = torch.tensor(encoding.ids)
            are_cut.append(bool(encoding.overflowing))
        return ids, are_cut

    def decode(self, ids: Tensor | Iterable[Sequence[int]]) -> list[str]:
        """Each row's text, without special tokens. With no tokenizer, its ids are written out."""
        rows = ids.tolist() if isinstance(ids, Tensor) else ids
        unpadded = [[int(token) for token in row if token != PADDING] for row in rows]
        if not self.tokenizer:
            return [" ".join(map(str, row)) for row in unpadded]
        return [self._parsed.decode(row) for row in unpadded]

    @property
    def _parsed(self) -> Any:
        return _parse(self.tokenizer, self.shape[0])


def lengths_of(ids: Tensor) -> Tensor:
    """The number of tokens in each row."""
    return (ids != PADDING).sum(1)


@lru_cache(maxsize=4)
def _parse(written: str, max_tokens: int) -> Any:
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise UserError(f"text needs an extra: pip install -e '.[hf]' in the checkout ({error})") from error
    try:
        tokenizer = Tokenizer.from_str(written)
    except Exception as error:  # The library raises no narrower kind.
        raise UserError(f"the task has no tokenizer that can be read: {error}") from error
    if max_tokens <= tokenizer.num_special_tokens_to_add(is_pair=False):
        raise UserError(f"{max_tokens} tokens leave no room for a text between its special ones; raise data.max_tokens")
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_tokens)
    # A note that quotes "[SEP]" or "<|endoftext|>" means those letters.
    tokenizer.encode_special_tokens = True
    return tokenizer

"""The pretrained encoder that turns a text into a unit vector."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rankline_contract.base.files import read_json

from .cache import VectorCache
from .hub import ModelFiles, explaining
from .pooling import Pooling

_TOKENS_AT_ONCE = 2048
_TEXTS_A_COMMIT = 2048
_REPORT_EVERY = 8 * _TEXTS_A_COMMIT
# Longer texts are cut before the tokenizer sees them, far beyond what it would keep.
_CHARACTERS_A_TOKEN = 64

Tokens = Sequence[Sequence[int]]


class TextEncoder(nn.Module):
    def __init__(self, files: ModelFiles, max_tokens: int) -> None:
        super().__init__()
        self.files = files
        self.model = files.load()
        with explaining(f"{files.name} cannot encode text", "Choose another text encoder."):
            self.pooling = Pooling(files)
            self.tokenizer = files.tokenizer()
            path = files.root / "sentence_bert_config.json"
            settings = read_json(path) if path.exists() else {}
            self.lower_case = bool(settings.get("do_lower_case"))
            positions = getattr(self.model.config, "max_position_embeddings", None)
            limits = settings.get("max_seq_length"), self.tokenizer.model_max_length, positions
            self.max_tokens = min(max_tokens, *(limit for limit in limits if limit))
            with torch.no_grad():
                self.size = self.eval()(self.tokens(["size"])).shape[1]

    def tokens(self, texts: Sequence[str]) -> Tokens:
        texts = [text[: self.max_tokens * _CHARACTERS_A_TOKEN] for text in texts]
        found = self.tokenizer(
            [text.lower() for text in texts] if self.lower_case else texts,
            truncation=True,
            max_length=self.max_tokens,
            # A title that contains "[SEP]" is text like any other.
            split_special_tokens=True,
        )
        return [ids or [0] for ids in found["input_ids"]]

    def forward(self, tokens: Tokens) -> Tensor:
        """[texts, size]. Texts of like length go together, and memory holds one group at a time."""
        order = np.argsort([-len(ids) for ids in tokens], kind="stable")
        parts, start = [], 0
        while start < len(order):
            count = max(_TOKENS_AT_ONCE // len(tokens[order[start]]), 1)
            inputs = self._padded([tokens[row] for row in order[start : start + count]])
            if torch.is_grad_enabled():
                parts.append(checkpoint(self._group, *inputs, use_reentrant=False))
            else:
                parts.append(self._group(*inputs))
            start += count
        return torch.cat(parts)[torch.from_numpy(order.argsort())]

    def _padded(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        lengths = np.array([len(ids) for ids in tokens])
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.full(mask.shape, self.tokenizer.pad_token_id or 0, np.int64)
        ids[mask] = np.concatenate(tokens)
        device = self.model.device
        return torch.from_numpy(ids).to(device), torch.from_numpy(mask).long().to(device)

    def _group(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.pooling(self.model(input_ids=ids, attention_mask=mask)[0], mask)

    @torch.no_grad()
    def vectors(
        self, texts: Sequence[str], cache_folder: Path | None, say: Callable[[str], None]
    ) -> Tensor:
        """[texts, size] from the weights as loaded, and zeros for an empty text."""
        cache = VectorCache(cache_folder, f"{self.files.digest[:32]}-{self.max_tokens}", say)
        distinct = list(dict.fromkeys(filter(None, texts)))
        found = cache.get(distinct, self.size)
        missing = [text for text in distinct if text not in found]
        say(f"Encoding {len(missing):,} item texts; {len(found):,} more were in the cache")
        for start in range(0, len(missing), _TEXTS_A_COMMIT):
            if start and not start % _REPORT_EVERY:
                say(f"Encoded {start:,} of {len(missing):,}")
            part = missing[start : start + _TEXTS_A_COMMIT]
            encoded = self(self.tokens(part)).cpu().numpy()
            cache.put(part, encoded)
            found.update(zip(part, encoded, strict=True))
        nothing = np.zeros(self.size, np.float32)
        return torch.from_numpy(np.stack([found.get(text, nothing) for text in texts]))

    def save(self, folder: Path, fine_tuned: bool) -> list[Path]:
        return self.files.copy_to(folder, self.model.save_pretrained if fine_tuned else None)


class ItemReader(nn.Module):
    """Encodes items by index, afresh at each call, so that gradients reach the encoder."""

    def __init__(self, encoder: TextEncoder, texts: Sequence[str]) -> None:
        super().__init__()
        self.encoder = encoder
        self.tokens = encoder.tokens(texts)
        self.has_text = torch.tensor([bool(text) for text in texts])

    def forward(self, items: Tensor) -> Tensor:
        vectors = self.encoder([self.tokens[item] for item in items.tolist()])
        return vectors * self.has_text.to(vectors.device)[items, None]

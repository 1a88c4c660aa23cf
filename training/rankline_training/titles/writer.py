"""A causal language model with LoRA adapters, which reads one vector in place of a token."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from rankline_contract.errors import ConfigError

from ..fit.devices import sent
from ..text.hub import ModelFiles, explaining, library
from .config import TitleRecipe
from .prompt import DESCRIPTION, TITLE, ItemText, Prompt

# Where the vector goes, and what a loss passes over.
_SLOT, _IGNORED = -1, -100
# oneDNN compiles each bfloat16 product for its shape.
_LENGTH_STEP = 8
_CHARACTERS_A_TOKEN = 64
_PROFILE_PROMPT = " is a customer who likes:\n"


class Completion(NamedTuple):
    prompt: list[int]
    response: list[int]


class Writer:
    """No module, so that checkpoints and ranks deal only with its `adapters`."""

    def __init__(
        self, files: ModelFiles, recipe: TitleRecipe, prompt: Prompt, precision: str
    ) -> None:
        peft, transformers = library("peft"), library()
        self.recipe, self.prompt, self.tokenizer = recipe, prompt, files.tokenizer()
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        self.end = self.tokenizer.eos_token_id
        if self.end is None or files.config()["model_type"] in _masked_models():
            raise ConfigError(f"{files.name} is not a causal language model. Choose another.")
        self.model = files.load_with(transformers.AutoModelForCausalLM, files.config(), dtype)
        rank = recipe.lora_rank
        lora = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        with (
            explaining(f"{files.name} takes no LoRA", "Choose another."),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "fan_in_fan_out")
            # It changes the model in place.
            peft.get_peft_model(self.model, lora)
        learned = ((n, p) for n, p in self.model.eval().named_parameters() if p.requires_grad)
        self.adapters = nn.ParameterDict({name.replace(".", "/"): p for name, p in learned})
        # Given a slice of the states, PyTorch would copy the head's weights for every row.
        self.model.get_output_embeddings().register_forward_pre_hook(
            lambda _, states: states[0].clone(memory_format=torch.contiguous_format)
        )
        words = self.model.get_input_embeddings()
        self.size = words.embedding_dim
        some = torch.arange(0, words.num_embeddings, min(words.num_embeddings // 1_024 + 1, 16))
        self.scale = float(words(some).float().std())
        # The model's own settings may sample, or punish the repetition that a title consists of.
        self.model.generation_config = transformers.GenerationConfig(
            max_new_tokens=recipe.title_tokens + 1, eos_token_id=self.end, pad_token_id=self.end
        )
        self._start = [each for each in [self.tokenizer.bos_token_id] if each is not None]
        self._check_room(files.name)

    def can_repeat(self, title: str) -> bool:
        most = self.recipe.title_tokens
        return len(self._text(title, most + 1)) <= most

    def title_prompt(self, item: ItemText) -> list[int]:
        values = {
            TITLE: self._text(item.title, self.recipe.title_tokens),
            DESCRIPTION: self._text(item.description, self.recipe.description_tokens),
        }
        return self._around(values)

    def title_completion(self, item: ItemText, title: str) -> Completion:
        return Completion(self.title_prompt(item), self._response(title, self.recipe.title_tokens))

    def profile_completion(self, profile: str) -> Completion:
        prompt = [*self._start, _SLOT, *self._markup(_PROFILE_PROMPT)]
        return Completion(prompt, self._response(profile, self.recipe.profile_tokens))

    def mean_words(self, profiles: Sequence[str]) -> Tensor:
        """The mean embedding of each one's tokens."""
        words, most = self.model.get_input_embeddings(), self.recipe.profile_tokens
        tokens = (torch.tensor(self._text(p, most) or [self.end]) for p in profiles)
        return torch.stack([words(sent(own, self.model.device)).float().mean(0) for own in tokens])

    def losses(self, completions: Sequence[Completion], vectors: Tensor) -> Tensor:
        """Each response's cross-entropy, summed over its tokens."""
        longest = max(len(prompt) + len(response) - 1 for prompt, response in completions)
        length = longest + -longest % _LENGTH_STEP
        ids = torch.full((len(completions), length + 1), self.end)
        labels = torch.full_like(ids, _IGNORED)
        for row, (prompt, response) in enumerate(completions):
            ids[row, : len(prompt) + len(response)] = torch.tensor(prompt + response)
            labels[row, len(prompt) : len(prompt) + len(response)] = torch.tensor(response)
        at = (labels[:, 1:] != _IGNORED).nonzero(as_tuple=True)
        rows, places, labels = (sent(each, vectors.device) for each in (*at, labels[:, 1:][at]))
        # The head is a fifth of a small model, and only the responses need it.
        head, padding = self.model.get_output_embeddings(), -len(rows) % _LENGTH_STEP**2
        only_responses = head.register_forward_pre_hook(
            lambda _, states: functional.pad(states[0][rows, places], (0, 0, 0, padding))[None]
        )
        with only_responses, self._arithmetic():
            # Padding lies to the right, where the causal mask hides it. With no cache,
            # Transformers would wait for the GPU to tell whether sequences are packed.
            output = self.model(inputs_embeds=self._embedded(ids[:, :-1], vectors), use_cache=True)
        logits = output.logits[0, : len(rows)].float()
        each = functional.cross_entropy(logits, labels, reduction="none")
        return each.new_zeros(len(completions)).index_add(0, rows, each)

    @torch.no_grad()
    def write(self, items: Sequence[ItemText], vectors: Tensor) -> list[str | None]:
        """The likeliest next token, each time. None for a title that does not end."""
        prompts = list(map(self.title_prompt, items))
        ids = torch.full((len(prompts), max(map(len, prompts))), self.end)
        mask = torch.zeros_like(ids)
        for row, prompt in enumerate(prompts):
            ids[row, -len(prompt) :], mask[row, -len(prompt) :] = torch.tensor(prompt), 1
        with explaining("The language model cannot write", "Choose another."), self._arithmetic():
            written = self.model.generate(
                inputs_embeds=self._embedded(ids, vectors), attention_mask=mask.to(vectors.device)
            )
        return [
            self.tokenizer.decode(row[: row.index(self.end)]).strip() if self.end in row else None
            for row in written.tolist()
        ]

    @contextmanager
    def _arithmetic(self) -> Iterator[None]:
        """Left alone, PEFT would copy each layer's input to float32, and autocast copy it back."""
        model, uncast = self.model, library("peft.helpers").disable_input_dtype_casting
        with (
            torch.autocast(model.device.type, torch.bfloat16, model.dtype == torch.bfloat16),
            uncast(model),
        ):
            yield

    def _embedded(self, ids: Tensor, vectors: Tensor) -> Tensor:
        ids = sent(ids.contiguous(), vectors.device)
        words = self.model.get_input_embeddings()(ids.clamp(min=0))
        # At the size of a word, whatever the model.
        token = self.scale * functional.layer_norm(vectors.float(), (self.size,))
        return torch.where((ids == _SLOT)[:, :, None], token[:, None].to(words.dtype), words)

    def _around(self, values: dict[str, list[int]]) -> list[int]:
        before = self._markup(self.prompt.before)
        start = [] if before[:1] == self._start else self._start
        after = (values[p] if p in values else self._markup(p) for p in self.prompt.pieces())
        return [*start, *before, _SLOT, *(token for piece in after for token in piece)]

    def _markup(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def _text(self, text: str, most: int) -> list[int]:
        """A title that spells a special token is text like any other."""
        options: Any = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return self.tokenizer.encode(text[: most * _CHARACTERS_A_TOKEN], **options)[:most]

    def _response(self, text: str, most: int) -> list[int]:
        """One that is cut has no end, or the model would learn to stop in the middle."""
        return [*self._text(text, most + 1), self.end][: most + 1]

    def _check_room(self, name: str) -> None:
        recipe = self.recipe
        longest = {TITLE: [0] * recipe.title_tokens, DESCRIPTION: [0] * recipe.description_tokens}
        needed = max(
            len(self._around(longest)) + recipe.title_tokens,
            len(self.profile_completion("").prompt) + recipe.profile_tokens,
        )
        room = getattr(self.model.config, "max_position_embeddings", None)
        if room and needed + _LENGTH_STEP > room:
            raise ConfigError(
                f"{name} reads {room:,} tokens, and an example may have {needed + _LENGTH_STEP:,}. "
                "Lower description_tokens, title_tokens or profile_tokens."
            )


def _masked_models() -> Any:
    """BERT and its kin load as causal models too, and then see the answer."""
    return library("transformers.models.auto.modeling_auto").MODEL_FOR_MASKED_LM_MAPPING_NAMES

"""The miniature's tokenizers and its Qwen3, which is trained as a language model on captions."""

from __future__ import annotations

import random
import string
from typing import Any

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from torch.nn.utils.rnn import pad_sequence
from tqdm import trange

from anima_core.demo import drawings
from anima_core.families.anima.text_encoder import build_qwen3
from anima_core.families.anima.tokenizers import QWEN_EMPTY, T5_END, Tokenizers

WIDTH = 64


def plain_caption(scene: drawings.Scene, rng: random.Random) -> str:
    return rng.choice(
        [
            scene.caption,
            scene.caption,
            f"{scene.colour} {scene.subject}, {scene.background} background",
            f"{scene.background} background, {scene.subject}, {scene.colour}",
            f"a {scene.colour} {scene.subject}",
            f"a {scene.subject} on a {scene.background} background",
        ]
    )


def caption(scene: drawings.Scene, rng: random.Random) -> str:
    """Sometimes with a made-up word, so that words which the model does not know leave it calm."""
    words = plain_caption(scene, rng).split()
    if rng.random() < 0.2:
        junk = "".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 8)))
        words.insert(rng.randint(0, len(words)), junk)
    return " ".join(words)


def train_tokenizers() -> Tokenizers:
    """Known words become single tokens. Anything else is spelt out, in bytes for Qwen and in letters for T5."""
    rng = random.Random(0)
    corpus = [plain_caption(drawings.random_scene(rng), rng) for _ in range(2000)]

    qwen3 = Tokenizer(models.BPE())
    qwen3.normalizer = normalizers.Lowercase()
    qwen3.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    qwen3.train_from_iterator(
        corpus, trainers.BpeTrainer(special_tokens=[QWEN_EMPTY], initial_alphabet=alphabet, show_progress=False)
    )

    t5 = Tokenizer(models.BPE(unk_token="<unk>"))
    t5.normalizer = normalizers.Lowercase()
    t5.pre_tokenizer = pre_tokenizers.Whitespace()
    specials, letters = ["<pad>", T5_END, "<unk>"], list(string.ascii_lowercase)
    t5.train_from_iterator(
        corpus, trainers.BpeTrainer(special_tokens=specials, initial_alphabet=letters, show_progress=False)
    )
    return Tokenizers(qwen3, t5)


def train_qwen3(tokenizers: Tokenizers, steps: int) -> Any:
    rng = random.Random(1)
    torch.manual_seed(1)
    model = build_qwen3(
        vocab_size=tokenizers.qwen3.get_vocab_size(),
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for _ in trange(steps, desc="Qwen3", mininterval=5):
        texts = [caption(drawings.random_scene(rng), rng) for _ in range(32)]
        rows = [torch.tensor(tokenizers(text, literal=True).qwen3) for text in texts]
        ids = pad_sequence(rows, batch_first=True, padding_value=-100)
        logits = model(ids[:, :-1].clamp(min=0)).last_hidden_state @ model.embed_tokens.weight.T
        F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model

"""Trains the miniature Anima in `anima_core/demo/weights`: `python -m tools.miniature WORK_DIR`.

Parts that are already there are kept, so delete the ones that should be trained again.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch

from anima_core.cli.terminal import Terminal
from anima_core.demo import miniature
from anima_core.families.anima.text_encoder import Qwen3Encoder
from anima_core.families.anima.tokenizers import METADATA_KEY
from anima_core.weights.lazy import Weights
from anima_core.weights.tensor_file import open_weights, write_weights

from .dit import train_dit
from .text import train_qwen3, train_tokenizers
from .vae import train_vae

ABOUT = {"description": "Part of the miniature Anima, a toy model that draws flat shapes at 64x64.", "license": "MIT"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a folder for the drawings, their cache and the log")
    parser.add_argument("--vae-steps", type=int, default=10000)
    parser.add_argument("--qwen3-steps", type=int, default=200)
    parser.add_argument("--dit-steps", type=int, default=10000)
    args = parser.parse_args()

    if not miniature.VAE.exists():
        write_weights(miniature.VAE, Weights.of(train_vae(args.vae_steps).state_dict()).cast(torch.float16), ABOUT)
    if not miniature.TEXT_ENCODER.exists():
        tokenizers = train_tokenizers()
        weights = Weights.of(train_qwen3(tokenizers, args.qwen3_steps).state_dict()).renamed("model.{}".format)
        embedded = {METADATA_KEY.format(kind): getattr(tokenizers, kind).to_str() for kind in ("qwen3", "t5")}
        write_weights(miniature.TEXT_ENCODER, weights.cast(torch.float16), ABOUT | embedded)
    if not miniature.MODEL.exists():
        vocabulary = Qwen3Encoder.load(miniature.TEXT_ENCODER).tokenizers.t5.get_vocab_size()
        with Terminal() as terminal:
            path = train_dit(args.work, miniature.TEXT_ENCODER, miniature.VAE, vocabulary, args.dit_steps, terminal)
        write_weights(miniature.MODEL, open_weights(path), ABOUT)


if __name__ == "__main__":
    main()

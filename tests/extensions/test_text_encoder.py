"""LoRAs on Qwen3."""

import pytest
import torch
from safetensors.torch import load_file

from anima_core.base.errors import AnimaError
from anima_core.demo import miniature
from anima_core.families.anima.context import HIDDEN
from anima_core.families.anima.text_encoder import Qwen3Encoder, encoded_again
from anima_core.methods.lora.layers import attached
from anima_core.methods.lora.settings import LoraSettings

from ..conformance.kit import error
from ..helpers import random_adapter
from .kit import PREVIEW, levels_apart, panels, sampled


def parts(trained):
    return {key.split("_")[1] if key.startswith("lora_") else "model" for key in load_file(trained.path)}


def test_gradients_are_those_of_transformers_own_forward_pass(encoder):
    with torch.inference_mode():  # as ComfyUI loads it
        loaded = Qwen3Encoder.load(miniature.TEXT_ENCODER)
    (qwen3, tokenize), captions = loaded.trainable(), ["a red star on a white background", "a cat"]
    texts = [encoder.encode([one], literal=True)[0] | tokenize(one, True) for one in captions]
    paths = [path for path, layer in qwen3.named_modules() if isinstance(layer, torch.nn.Linear)][:-1]
    with attached(qwen3, random_adapter(qwen3, LoraSettings(2, 2), paths)):
        ours = [text[HIDDEN] for text in encoded_again(qwen3, texts, torch.device("cpu"))]
        embedded = (qwen3.embed_tokens(text["qwen_ids"][None]).float() for text in texts)
        theirs = [qwen3(inputs_embeds=one).last_hidden_state[0] for one in embedded]
        trained = [parameter for parameter in qwen3.parameters() if parameter.requires_grad]
        got, want = (torch.autograd.grad(torch.cat(states).sin().sum(), trained) for states in (ours, theirs))
    assert max(map(error, got, want)) < 1e-4 and len(trained) == 2 * len(paths)


def test_the_file_gives_the_preview_and_the_run_resumes(runs):
    settings = {"train_text_encoder": True, "text_encoder_lr": 0.02, "caption_dropout_rate": 0.3}
    trained = runs(**settings, **PREVIEW)
    assert parts(trained) == {"model", "te"} and "lora_te_layers_0_mlp_up_proj.alpha" in load_file(trained.path)
    ((preview,),) = map(panels, runs.previews())
    assert levels_apart(preview, sampled(lora=trained.path)) <= 1
    runs.assert_resumes(trained, **settings)


def test_it_trains_alone_and_goes_on_from_its_file(runs):
    trained = runs(network_train_text_encoder_only=True, learning_rate=0.02)
    assert parts(trained) == {"te"} and levels_apart(sampled(), sampled(lora=trained.path)) > 2
    frozen = runs("b", train_text_encoder=True, text_encoder_lr=0, network_weights=trained.path, max_train_steps=1)
    first, second = load_file(trained.path), load_file(frozen.path)
    assert all(torch.equal(second[key], tensor) for key, tensor in first.items()) and len(second) > len(first)


def test_a_released_run_file_leaves_it_frozen_and_names_the_key(runs, observer):
    assert not runs.read(text_encoder_lr=[1e-4]).settings.text_encoder.is_in_use
    assert "train_text_encoder = true" in observer.text
    assert not runs.read(train_text_encoder=True, network_train_unet_only=True).settings.text_encoder.is_in_use
    with pytest.raises(AnimaError, match="exclude each other"):
        runs.read(network_train_text_encoder_only=True, network_train_unet_only=True)

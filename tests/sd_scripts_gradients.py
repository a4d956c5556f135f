"""Run by sd-scripts' Python, in its folder: writes a LoRA on Qwen3 and the DiT, and its gradients for one batch."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import Qwen3Config, Qwen3Model

if __name__ == "__main__":
    sys.path.insert(0, ".")
    from library import anima_models, anima_utils, strategy_anima
    from networks import lora_anima

    (folder, dit_file, qwen3_file), blocks = map(Path, sys.argv[1:4]), int(sys.argv[4])
    whole = anima_models.Anima  # its loader has a fixed depth
    anima_models.Anima = lambda **sizes: whole(**sizes | {"num_blocks": blocks})
    given, config = load_file(folder / "batch.safetensors"), Path("configs/qwen3_06b/config.json")
    qwen3 = Qwen3Model(Qwen3Config(**json.loads(config.read_text()) | {"use_cache": False})).float()
    qwen3.load_state_dict({key.removeprefix("model."): value for key, value in load_file(qwen3_file).items()})
    dit = anima_utils.load_anima_model("cpu", str(dit_file), "torch", False, "cpu", torch.float32)
    for model in (qwen3, dit):
        model.requires_grad_(False)

    torch.manual_seed(0)
    network = lora_anima.create_network(1.0, 4, 2, None, [qwen3], dit)
    network.apply_to([qwen3], dit)
    for name, parameter in network.named_parameters():
        if "lora_up" in name:
            torch.nn.init.normal_(parameter, std=0.01)
    save_file(network.state_dict(), folder / "lora.safetensors")

    tokens = [given[name] for name in ("qwen3_ids", "qwen3_mask", "t5_ids", "t5_mask")]
    states, mask, t5_ids, t5_mask = strategy_anima.AnimaTextEncodingStrategy().encode_tokens(None, [qwen3], tokens)
    latents, noise, sigma = given["latents"], given["noise"], given["sigma"]
    texts = {"target_input_ids": t5_ids, "target_attention_mask": t5_mask, "source_attention_mask": mask}
    noisy = torch.lerp(latents, noise, sigma.view(-1, 1, 1, 1, 1))
    velocity = dit(noisy, sigma, states, padding_mask=torch.zeros_like(latents[:, :1, 0]), **texts)
    torch.nn.functional.mse_loss(velocity, noise - latents).backward()
    save_file({name: parameter.grad for name, parameter in network.named_parameters()}, folder / "grads.safetensors")

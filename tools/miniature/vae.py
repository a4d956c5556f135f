"""Trains the miniature's VAE on doodles of every colour, so that it can carry things that the DiT has not seen."""

from __future__ import annotations

import math
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

from anima_core.demo import drawings
from anima_core.families.wan_vae import latents
from anima_core.families.wan_vae.network import LATENT_CHANNELS, WanVAE, run

WIDTH = 8
LATENT_NOISE = 0.2  # keeps the decoder calm when the DiT's latents are a little off


def doodle(rng: random.Random) -> np.ndarray:
    def colour(palette: dict[str, drawings.Colour]) -> drawings.Colour:
        if rng.random() < 0.55:
            return rng.choice(list(palette.values()))
        return rng.randrange(256), rng.randrange(256), rng.randrange(256)

    parts: list[tuple[drawings.Outline, drawings.Colour]] = []
    for radius in [rng.uniform(15, 28), *(rng.uniform(3, 13) for _ in range(rng.randrange(6)))]:
        centre = complex(rng.uniform(16, 48), rng.uniform(16, 48))
        angle = rng.choice([0, rng.uniform(0, 2 * math.pi)])
        scale = radius * complex(math.cos(angle), math.sin(angle))
        points = [centre + complex(x, y) * scale for x, y in rng.choice(list(drawings.SHAPES.values()))]
        palette = drawings.COLOURS | drawings.BACKGROUNDS if parts else drawings.COLOURS
        parts.append(([(p.real, p.imag) for p in points], colour(palette)))
    return np.asarray(drawings.paint(parts, colour(drawings.BACKGROUNDS)))


def pixels_of(images: list[np.ndarray]) -> Tensor:
    return (torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 127.5 - 1).unsqueeze(2)


def encode(vae: WanVAE, pixels: Tensor) -> Tensor:
    fine, coarse = vae.encoding_layers()
    return run(fine + coarse, pixels, None)[:, :LATENT_CHANNELS]


def train_vae(steps: int) -> WanVAE:
    rng = random.Random(0)
    torch.manual_seed(0)
    vae = WanVAE(WIDTH)
    for name, parameter in vae.named_parameters():
        if name.endswith("residual.6.weight"):
            nn.init.zeros_(parameter)
    coarse, fine = vae.decoding_layers()
    optimizer = torch.optim.AdamW(vae.parameters(), betas=(0.9, 0.99), weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, steps, pct_start=0.05, cycle_momentum=False)
    bar = trange(steps, desc="VAE", mininterval=5)
    for step in bar:
        side, count = (32, 12) if step < 0.8 * steps else (drawings.SIZE, 6)  # crops are quicker; end on whole images
        corners = [[rng.randint(0, drawings.SIZE - side) for _ in range(2)] for _ in range(count)]
        pixels = pixels_of([doodle(rng)[y : y + side, x : x + side] for x, y in corners])
        z = encode(vae, pixels)
        decoded = run(coarse + fine, z + LATENT_NOISE * torch.rand(count, 1, 1, 1, 1) * torch.randn_like(z), None)
        error = F.mse_loss(decoded, pixels)
        (4 * error + F.l1_loss(decoded, pixels) + 0.01 * z.square().mean()).backward()
        nn.utils.clip_grad_norm_(vae.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        bar.set_postfix_str(f"{10 * math.log10(4 / error.item()):.1f} dB", refresh=False)
    _finish(vae, pixels_of([np.asarray(drawings.random_scene(rng).draw()) for _ in range(256)]))
    return vae


@torch.no_grad()
def _finish(vae: WanVAE, pixels: Tensor) -> None:
    """Rescale the latents to the real VAE's constants, and clear the time slices that stills never trained."""
    z = encode(vae, pixels)
    mean = z.mean((0, 2, 3, 4))
    gain = torch.tensor(latents.STD) / (z - mean.view(-1, 1, 1, 1)).std()
    offset = torch.tensor(latents.MEAN) - mean * gain
    assert vae.conv1.bias is not None and vae.conv2.bias is not None
    vae.conv1.weight[:LATENT_CHANNELS] *= gain.view(-1, 1, 1, 1, 1)
    vae.conv1.bias[:LATENT_CHANNELS] = vae.conv1.bias[:LATENT_CHANNELS] * gain + offset
    vae.conv2.weight /= gain.view(1, -1, 1, 1, 1)
    vae.conv2.bias -= vae.conv2.weight.flatten(1) @ offset
    for module in vae.modules():
        if isinstance(module, nn.Conv3d):
            module.weight[:, :, :-1] = 0

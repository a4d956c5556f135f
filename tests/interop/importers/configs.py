"""A small config of each tool, and independent formulas to compare an imported run with."""

import json
from pathlib import Path

import torch

from anima_core.data.sources.dataset import Item
from anima_core.families import likely_family
from anima_core.families.anima.config import AnimaConfig
from anima_core.families.anima.dit import AnimaDiT
from anima_core.interop.importers import import_config
from anima_core.methods.lora.targets import target_paths
from anima_core.training.schedule import Schedule

PIPE = """output_dir = 'runs/fox'
dataset = 'sets/foxes.toml'
epochs = 6
micro_batch_size_per_gpu = 2
gradient_accumulation_steps = 2
save_every_n_epochs = 2
{top}
[model]
type = 'anima'
transformer_path = 'dit.safetensors'
vae_path = 'vae.safetensors'
llm_path = 'llm.safetensors'
dtype = 'bfloat16'
{model}
[adapter]
type = 'lora'
rank = 24
{adapter}
[optimizer]
type = 'adamw_optimi'
lr = 4e-5
{optimizer}
"""
PIPE_DATA = """resolutions = [512]
{data}
[[directory]]
path = 'foxes'
num_repeats = 3
{folder}
"""
ONETRAINER = {
    "model_type": "ANIMA",
    "training_method": "LORA",
    "base_model_name": "someone/anima-diffusers",
    "learning_rate": 0.0002,
    "layer_filter": "attn1,attn2,ff",
    "concepts": [{"path": "foxes", "balancing": 2.0}],
    "samples": [{"prompt": "a fox", "width": 768}],
}
TOOLKIT = """job: extension
config:
  name: fox
  process:
    - type: sd_trainer
      trigger_word: f0x
      network: {{type: lora, linear: 16, linear_alpha: 4, {network}}}
      datasets:
        - {{folder_path: foxes, resolution: [512, 768], {data}}}
      train: {{steps: 900, lr: 2e-4, noise_scheduler: flowmatch, {train}}}
      model: {{name_or_path: someone/anima-diffusers, arch: anima, {model}}}
      sample: {{seed: 7, walk_seed: true, prompts: ["[trigger] in snow", "[name] at night --w 768 --n blur"], {sample}}}
      {process}
"""


class _Parts(dict):
    def __missing__(self, key):
        return ""


def pipe(place, /, **parts):
    (place / "foxes.toml").write_text(PIPE_DATA.format_map(_Parts(parts)))
    return written(place / "pipe.toml", PIPE.format_map(_Parts(parts)))


def onetrainer(folder, /, **changes):
    return written(folder / "one.json", json.dumps(ONETRAINER | changes, indent=1))


def toolkit(folder, /, **parts):
    return written(folder / "job.yaml", TOOLKIT.format_map(_Parts(parts)))


def written(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def edited(path, *pairs):
    text = path.read_text(encoding="utf-8")
    for old, new in pairs:
        assert old in text
        text = text.replace(old, new)
    return written(path, text)


def run_of(path):
    return import_config(path).run


def says(lines, *words):
    return any(all(word in line for word in words) for line in lines)


def scale_of(run):
    return run.settings.lora.alpha / run.settings.lora.rank


def steps_of(run, images):
    """The run's length if each folder has this many large square images."""
    square = (4096, 4096)
    items = [Item(s, Path(), "", square, s.buckets.choose(square), "", s.repeats) for s in run.sources] * images
    return Schedule(items, run.settings).total_steps()


def rates_of(run, total):
    return [run.settings.optimizer.rate_at(step, total) for step in range(total)]


def draws(count=20_000):
    """Uniform and normal numbers."""
    generator = torch.Generator().manual_seed(5)
    return torch.rand(count, generator=generator), torch.randn(count, generator=generator)


def shift(sigma, by):
    return torch.sigmoid(sigma.logit() + torch.tensor(float(by)).log())


def density_gap(run, sigmas, tokens=1024):
    """The largest difference between the CDF of these sigmas and that of the run's."""
    noise, generator = run.settings.noise, torch.Generator().manual_seed(9)
    is_whole = (noise.min_timestep, noise.max_timestep) == (0, 1000)
    ours = noise._draw(60_000, tokens, generator) if not is_whole else noise.draw_sigmas(20_000, tokens, generator)
    ours = ours[(ours >= noise.min_timestep / 1000) & (ours <= noise.max_timestep / 1000)]
    levels = torch.linspace(0.01, 0.99, 50)[:, None]
    return float(((ours < levels).float().mean(1) - (sigmas < levels).float().mean(1)).abs().max())


def layers_of(run):
    with torch.device("meta"):
        model = AnimaDiT(AnimaConfig(depth=3))
    return set(target_paths(likely_family(None), model, run.settings.lora.targets, lambda note: None))

"""The published Anima's wording and recipes. Each value is what others found on its weights, or saves time."""

from __future__ import annotations

from ...base.subjects import CHARACTER, CONCEPT, STYLE
from ..profile import Choice, Profile, Recipe, Steps
from ..prompt_style import PromptStyle

_RATING = r"(rating[:_ ] ?)?"  # as boorus and other taggers write it
WORDING = PromptStyle(
    quality="masterpiece, best quality",
    faults="worst quality, low quality, blurry, jpeg artifacts",
    ratings={
        "safe": f"{_RATING}(safe|general)",
        "sensitive": f"{_RATING}sensitive",
        "nsfw": f"{_RATING}(nsfw|questionable)",
        "explicit": f"{_RATING}explicit",
    },
)

_SHARED = {
    "resolution": Choice(1024, "The size that the model is most used at."),
    "extra_resolutions": Choice([512, 768], "The author trains at several. These cut the time by two fifths."),
    "enable_bucket": Choice(True, "Images keep their aspect ratio."),
    "bucket_no_upscale": Choice(True, "An enlarged image teaches blur."),
    "network_dim": Choice(32, "The author's rank."),
    "network_alpha": Choice(32, "The author's alpha."),
    "learning_rate": Choice("auto", "Measured on your images, from the author's 2e-5 up."),
    "auto_learning_rate_max": Choice(1e-4, "Fizgig's rate for a character, and the highest in common use."),
    "lr_scheduler": Choice("constant", "Every checkpoint can be the last, and the run can go on."),
    "lr_warmup_steps": Choice(0.05, "anima_lora's warm-up."),
    "ema_decay": Choice(0.98, "Fizgig's. It steadies the checkpoints of single images."),
    "timestep_sampling": Choice("sigmoid", "The author's. A shift of 3 nearly never trains low noise."),
    "network_args": Choice([], "Attention and MLPs. Modulation sees no text, so it cannot follow a trigger."),
    "shuffle_caption": Choice(True, "anima_lora's. Sentences are never shuffled."),
    "caption_dropout_rate": Choice(0.0, "An empty caption would teach the subject without its trigger."),
    "preservation_weight": Choice(0.5, "Disya123 measured that it more than halves leakage. It needs a trigger."),
    "preservation_size": Choice(512, "The smallest size that the model works at."),
    "save_precision": Choice("bf16", "The model's own precision, at half the size."),
    "evaluation_images": Choice(6, "For the checkpoints that are close to the best."),
    "evaluation_screening_images": Choice(2, "Enough to drop the others."),
    "evaluation_steps": Choice(12, "With a second-order sampler, nearly as exact as Euler's 20."),
    "evaluation_second_order": Choice(True, "That sampler."),
    "evaluation_cfg_share": Choice(0.67, "The first steps decide what an image shows."),
}
_STYLE = {
    "auto_learning_rate_max": Choice(5e-5, "Fizgig's rate for a style."),
    "sigmoid_scale": Choice(1.3, "The author's style example, which trains more low noise, where texture is."),
    "network_args": Choice(
        ["train_modulation=True"], "The author trains modulation, and Disya123 found styles need it."
    ),
    "caption_dropout_rate": Choice(0.1, "anima_lora's. A style should show whatever the prompt says."),
}
_SUBJECT_STEPS = Steps(50, 1000, 1500, "Fizgig's 1,000 to 1,500.")

PROFILE = Profile(
    WORDING,
    rates=(2e-5, 1e-4),
    recipes={
        CHARACTER: Recipe(_SUBJECT_STEPS, _SHARED),
        STYLE: Recipe(Steps(20, 1500, 3000, "At half the rate, and over more images."), _SHARED | _STYLE),
        CONCEPT: Recipe(_SUBJECT_STEPS, _SHARED),
    },
    tagger="SmilingWolf/wd-vit-tagger-v3",
)

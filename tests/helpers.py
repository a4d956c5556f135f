import os
import random
from pathlib import Path

from anima_core.demo import drawings

ROOT = Path(__file__).parents[1]
HOST_DIR = Path(os.environ.get("COMFYUI_DIR") or Path.home() / "comfy/ComfyUI")


class Recorder:
    """An observer that remembers, and can ask to stop once a stage has come so far."""

    def __init__(self, stop_at=None):
        self.notes, self.reached, self.stop_at = [], {}, stop_at

    def progress(self, stage, done, total, detail=""):
        self.reached[stage] = done

    def note(self, message):
        self.notes.append(message)

    def should_stop(self):
        return self.stop_at is not None and self.reached.get(self.stop_at[0], -1) >= self.stop_at[1]

    @property
    def text(self):
        return "\n".join(self.notes)


def draw_pictures(folder, count, size=(64, 64), seed=0):
    rng = random.Random(seed)
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        scene = drawings.random_scene(rng)
        scene.draw().resize(size).save(folder / f"{index}.png")
        (folder / f"{index}.txt").write_text(f"{scene.caption}, picture {'abcdefghij'[index % 10]}", encoding="utf-8")
    return folder

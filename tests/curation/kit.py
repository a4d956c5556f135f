import random

from PIL import Image, ImageDraw, ImageFilter

from ..videos import write_video

SIZE = (320, 240)


def scene(seed, size=SIZE, shift=0):
    """Crisp shapes that follow from the seed, moved by `shift` pixels."""
    rng = random.Random(seed)

    def colour():
        return tuple(rng.randrange(256) for _ in "rgb")

    image = Image.new("RGB", size, colour())
    pen = ImageDraw.Draw(image)
    for _ in range(14):
        x, y, radius = rng.random() * size[0] + shift, rng.random() * size[1], rng.uniform(0.05, 0.2) * min(size)
        rng.choice([pen.ellipse, pen.rectangle])((x - radius, y - radius, x + radius, y + radius), colour())
    return image


def blurred(image, radius=4):
    return image.filter(ImageFilter.GaussianBlur(radius))


def shot(seed, sharp_at=3, frames=8):
    """A pan, of which one frame is in focus."""
    return [blurred(scene(seed, shift=2 * n), 0 if n == sharp_at else 2) for n in range(frames)]


def save(path, image, caption=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    if caption is not None:
        path.with_suffix(".txt").write_text(caption, encoding="utf-8")
    return path


def animate(path, frames, duration=100, caption=None):
    return save(path, frames[0], caption, save_all=True, append_images=frames[1:], duration=duration, lossless=True)


def scrape(folder):
    """One of each fault."""
    own = "1girl, solo, blue eyes, long hair"
    for number in range(4):
        save(folder / f"good{number}.png", scene(number), f"{own}, white background")
    save(folder / "copy.jpg", scene(0).resize((280, 210)), f"{own}, white_background", quality=80)
    save(folder / "blank.png", Image.new("RGB", SIZE, "grey"), own)
    save(folder / "blurred.png", blurred(scene(10)), own)
    save(folder / "tiny.png", scene(11, (36, 36)), own)
    save(folder / "sheet.png", scene(12, (640, 240)), f"{own}, reference_sheet, 2girls")
    save(folder / "party.png", scene(13), "3girls, blue eyes")
    save(folder / "marked.png", scene(14), f"{own}, (watermark:0.8), smile")
    write_video(folder / "clip.mp4", shot(20) + shot(21))
    return folder

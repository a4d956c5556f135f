import io
import json

import numpy as np
import pytest
from PIL import Image, ImageEnhance

from anima_core import Buckets, ClipSettings, Source, scan
from anima_core.data.media.animations import timed_frames
from anima_core.data.media.rendering import render_frames, render_images, render_small
from anima_core.data.media.stripping.images import stripped_image
from anima_core.data.media.views import View
from anima_core.jobs.stills import save_stills

from ..videos import moving_square, number_of, numbered, write_video
from .kit import SIZE, animate, scene, shot

BLACK = Image.new("RGB", SIZE)


def frames_taken(video, folder):
    saved, failures = save_stills([video], folder)
    assert not failures
    return [int(path.stem.rpartition("_")[2]) for path in saved]


def test_each_shot_gives_its_sharpest_frame_and_a_blank_or_repeated_one_none(anima, tmp_path):
    video = tmp_path / "clip.mp4"
    write_video(video, [BLACK] * 8 + shot(1, 2) + shot(2, 7) + shot(1, 4) + shot(3, 0))
    assert frames_taken(video, tmp_path / "out") == [10, 23, 32]
    assert json.loads(anima("stills", video, "--out", tmp_path / "out", "--json").out) == {"stills": []}


def test_fades_dissolves_and_quick_motion_make_no_further_stills(tmp_path):
    fade = [ImageEnhance.Brightness(scene(1)).enhance(n / 8) for n in range(9)]
    dissolve = [Image.blend(scene(1), scene(2), n / 12) for n in range(13)]
    square = [frame.resize(SIZE) for frame in moving_square((12, 30), (4, 0), 10)]
    write_video(tmp_path / "clip.mp4", fade + dissolve + [scene(2)] * 4 + square)
    first, second, third = frames_taken(tmp_path / "clip.mp4", tmp_path / "out")
    assert first in (8, 9) and 21 <= second <= 25 and third > 25


def test_a_broken_video_is_named_and_stops_no_other(anima, tmp_path):
    (tmp_path / "broken.mp4").write_text("no video")
    gif = animate(tmp_path / "a.gif", [BLACK, scene(1), scene(2)])
    assert "broken.mp4" in anima("stills", "broken.mp4", "--out", "out", status=2).err
    assert "broken.mp4" in anima("stills", "broken.mp4", gif, "--out", "out", status=1).err
    assert len(list((tmp_path / "out").iterdir())) == 2


@pytest.mark.parametrize("suffix", ["gif", "webp", "png"])
def test_an_animation_is_a_clip_at_its_own_times_where_clips_are_trained(tmp_path, suffix):
    path = animate(tmp_path / f"a.{suffix}", list(map(numbered, range(1, 5))), [100, 200, 100, 100])
    for stills in (True, False):
        clips = ClipSettings((5,), rate=10, stills=stills)
        (item,) = scan([Source(tmp_path, Buckets((64, 48), enabled=False), clips=clips)]).items
        assert [number_of(shown) for _, (shown,) in render_frames(item, [View()], item.clip.span)] == [1, 2, 2, 3, 4]
    exported = Image.open(io.BytesIO(stripped_image(path.read_bytes())))
    for (own, end), (other, until) in zip(timed_frames(exported), timed_frames(Image.open(path)), strict=True):
        assert np.array_equal(own.colour, other.colour) and end == until
    assert not scan([Source(tmp_path, clips=ClipSettings((33,)))]).has_clips


def test_an_animations_blank_first_frame_is_not_trained_and_its_stills_replace_it(tmp_path):
    gif = animate(tmp_path / "a.gif", [BLACK, *shot(1, 1, 3)])
    (item,) = scan([Source(tmp_path, Buckets(SIZE, enabled=False))]).items
    for shown in (render_images(item, [View()])[0], render_small(item, 320)):
        assert np.array_equal(shown, scene(1, shift=2))
    saved, _ = save_stills([gif], tmp_path)
    assert [item.path for item in scan([Source(tmp_path)]).items] == saved

import json
import random
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from anima_core.base.errors import AnimaError, Cancelled
from anima_core.data.batches import epoch_batches, load_batch
from anima_core.data.cache.building import build_cache
from anima_core.data.cache.entries import LATENTS, read_entry
from anima_core.data.cache.prune import prune
from anima_core.data.intake.archive import Incoming
from anima_core.data.intake.uploads import store_uploads
from anima_core.data.media import rendering
from anima_core.data.media.buckets import Buckets
from anima_core.data.media.clips import ClipSettings
from anima_core.data.media.images import to_pixels
from anima_core.data.media.rendering import render_frames, render_images
from anima_core.data.media.video_output import write_sample
from anima_core.data.media.views import PictureSettings, View
from anima_core.data.sources.dataset import Source, steps_per_epoch
from anima_core.data.sources.dataset_toml import dataset_file_text
from anima_core.data.sources.scan import scan
from anima_core.data.sources.sheet import contact_sheet
from anima_core.interop.dataset_file import read_dataset_file
from anima_core.pipeline.file_models import load_codec
from anima_core.sampling.flow import NoiseSettings

from ..conformance.kit import error
from ..helpers import Recorder, put
from ..videos import number_of, numbered, read_video, write_video


def found(folder, *lengths, source=None, cache=None, **clips):
    options = {"buckets": Buckets((64, 48), enabled=False), **(source or {})}
    return scan([Source(folder, clips=ClipSettings(lengths, **clips), **options)], cache=cache)


def frames_of(item):
    return [shown for _, (shown,) in render_frames(item, [View()], item.clip.span)]


def numbers(item):
    return list(map(number_of, frames_of(item)))


def problems(dataset):
    return {p.path.name: p.message for p in dataset.problems if "no caption" not in p.message}


@pytest.fixture
def codec(wan_files):
    return load_codec(wan_files.vae, torch.device("cpu"))


@pytest.mark.parametrize(
    ("lengths", "settings", "clips"),
    [
        ((1, 9, 17), {}, [(0, 1), (0, 9), (0, 17)]),
        ((9, 17), {"extraction": "chunk"}, [(0, 9), (9, 9), (18, 9), (0, 17)]),
        ((17,), {"extraction": "slide", "stride": 6}, [(0, 17), (6, 17), (12, 17)]),
        ((9,), {"extraction": "uniform", "samples": 4}, [(0, 9), (7, 9), (14, 9), (21, 9)]),
        ((29,), {"extraction": "uniform", "samples": 4}, [(0, 29), (1, 29)]),
        ((), {"extraction": "full"}, [(0, 29)]),
        ((), {"extraction": "full", "most_frames": 20}, [(0, 17)]),
    ],
)
def test_each_extraction_shows_its_own_frames(tmp_path, lengths, settings, clips):
    write_video(tmp_path / "a.MP4", 30, caption="a")
    dataset = found(tmp_path, *lengths, **settings)
    assert [numbers(item) for item in dataset.items] == [list(range(start, start + n)) for start, n in clips]
    assert not dataset.problems and {item.caption for item in dataset.items} == {"a"}


@pytest.mark.parametrize(
    ("name", "codec", "rate"),
    [
        *(("a.mp4", "libx264", rate) for rate in (8, 16, 24, 25, "30000/1001", 32, 60)),
        ("a.mkv", "libx264", 16),
        ("a.webm", "libvpx-vp9", 16),
        ("a.avi", "libx264", 32),
        ("a.mov", "libx265", 24),
    ],
)
def test_a_video_keeps_its_speed_at_any_rate(tmp_path, name, codec, rate):
    own = float(Fraction(rate))
    write_video(tmp_path / name, round(own * 2.25), rate, codec=codec)
    dataset = found(tmp_path, 33)
    shown = numbers(dataset.items[0])
    assert all(-1 < number - index * own / 16 < 0.5 for index, number in enumerate(shown))
    assert dataset.items[0].clip.among == 36 and ("repeated" in str(problems(dataset))) == (own < 16)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_variable_rate_follows_the_timestamps(tmp_path, name):
    times = [*range(0, 500, 25), 500, 1500, *range(1625, 2600, 125)]
    write_video(tmp_path / name, len(times), 40, times=[time + 700 for time in times])
    shown = numbers(found(tmp_path, 37).items[0])
    assert (
        all(abs(times[n] - 62.5 * index) < 62.5 / 2 for index, n in enumerate(shown[:8])) and shown[8:24] == [20] * 16
    )
    assert shown[24:] == [21, 21, 22, 22, 23, 23, 24, 24, 25, 25, 26, 26, 27]


def test_a_stated_rate_replaces_the_timestamps_and_rate_0_keeps_every_frame(tmp_path):
    write_video(tmp_path / "a.mp4", 40, 24)
    assert numbers(found(tmp_path, 5, stated_rate=48).items[0]) == [0, 3, 6, 9, 12]
    kept = found(tmp_path, 37, rate=0)
    assert numbers(kept.items[0]) == list(range(37)) and "67% of its speed" in problems(kept)["a.mp4"]


def test_the_promised_frames_are_always_there(tmp_path):
    rng = random.Random(0)
    for index in range(12):
        times = np.cumsum([rng.choice((5, 17, 33, 62, 63, 400)) for _ in range(rng.randint(1, 30))]).tolist()
        write_video(tmp_path / f"{index}.{rng.choice(('mp4', 'mkv'))}", len(times), times=times)
    for rate in (16, 7.5, 0):
        items = found(tmp_path, 1, extraction="slide", rate=rate).items
        for last in {item.path: item for item in items}.values():
            shown = [number_of(frame) for _, (frame,) in render_frames(last, [View()], range(last.clip.among))]
            assert shown == sorted(shown) and len(shown) == last.clip.start + 1


@pytest.mark.parametrize(("degrees", "mirrored"), [(90, False), (180, False), (-90, False), (0, True), (90, True)])
def test_rotation_metadata_turns_the_frames(tmp_path, degrees, mirrored):
    if not hasattr(av.VideoStream, "set_display_rotation"):
        pytest.skip("this PyAV cannot write a display matrix")
    stored = Image.new("RGB", (96, 48))
    stored.paste("white", (0, 0, 32, 16))
    write_video(tmp_path / "a.mp4", [stored] * 5, prepare=lambda s: s.set_display_rotation(degrees, hflip=mirrored))
    upright = stored.rotate(degrees, expand=True)
    upright = ImageOps.mirror(upright) if mirrored else upright
    (item,) = found(tmp_path, 5, source={"buckets": Buckets(upright.size, enabled=False)}).items
    assert item.size == upright.size and np.abs(np.array(frames_of(item)[4], int) - np.array(upright)).mean() < 3


def test_pixels_that_are_not_square_are_stretched(tmp_path):
    write_video(tmp_path / "a.mp4", 5, prepare=lambda stream: setattr(stream.codec_context, "sample_aspect_ratio", 2))
    assert found(tmp_path, 5).items[0].size == (128, 48)


@pytest.mark.parametrize(
    ("size", "matrix", "levels", "is_tagged"),
    [
        ((64, 48), "ITU709", "MPEG", True),
        ((64, 48), "ITU709", "JPEG", True),
        ((64, 48), "ITU601", "MPEG", False),
        ((1280, 720), "ITU709", "MPEG", False),
        ((1280, 720), "ITU601", "MPEG", True),
    ],
)
def test_colours_are_a_players(tmp_path, size, matrix, levels, is_tagged):
    colour = (210, 40, 90)
    frame = av.VideoFrame.from_image(Image.new("RGB", size, colour))
    frame = frame.reformat(format="yuv420p", dst_colorspace=matrix, dst_color_range=levels)

    def tag(stream):
        stream.codec_context.colorspace = {"ITU709": 1, "ITU601": 6}[matrix] if is_tagged else 2
        stream.codec_context.color_range = {"MPEG": 1, "JPEG": 2}[levels] * is_tagged

    write_video(tmp_path / "a.mp4", [frame], prepare=tag)
    shown = render_images(found(tmp_path, 1).items[0], [View()])[0]
    assert np.abs(np.array(shown.getpixel((20, 20))) - colour).max() <= 3


def test_a_saved_video_reads_back_with_its_frames_and_colours(tmp_path):
    images = [Image.blend(numbered(n), Image.new("RGB", (64, 48), (210, 40, 90)), 0.4) for n in range(65)]
    write_sample(tmp_path / "a.mp4", torch.cat(list(map(to_pixels, images)), dim=1), 16)
    (item,) = found(tmp_path, 65).items
    assert item.clip.among == 65 == len(read_video(tmp_path / "a.mp4")) and item.clip.timing.own_rate == 16
    assert np.abs(np.array(frames_of(item), int) - np.array(images)).mean() < 2


def test_nothing_is_dropped_in_silence(tmp_path):
    write_video(tmp_path / "long.mp4", 20)
    write_video(tmp_path / "middling.mp4", 12)
    write_video(tmp_path / "short.mp4", 8)
    write_video(tmp_path / "hdr.mp4", 20, prepare=lambda stream: setattr(stream.codec_context, "color_trc", 18))
    noise = [Image.frombytes("RGB", (64, 48), random.Random(n).randbytes(64 * 48 * 3)) for n in range(40)]
    for name, options in (("no_index.mp4", {}), ("cut.mp4", {"movflags": "faststart"})):
        data = write_video(tmp_path / name, noise, **options).read_bytes()
        (tmp_path / name).write_bytes(data[: len(data) * 2 // 3])
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "playlist.mp4").write_text("ffconcat version 1.0\nfile long.mp4\n")
    with av.open(str(tmp_path / "sound.mp4"), "w") as container:
        stream, silence = container.add_stream("aac", 8000), av.AudioFrame("fltp", "mono", 1024)
        silence.sample_rate = 8000
        silence.planes[0].update(bytes(silence.planes[0].buffer_size))
        container.mux([*stream.encode(silence), *stream.encode()])
    put(tmp_path / "still.png")

    dataset = found(tmp_path, 9, 18, stride=2)
    told = problems(dataset)
    shapes = [(item.path.stem, item.frames) for item in dataset.items]
    assert shapes == [("hdr", 9), ("hdr", 17), ("long", 9), ("long", 17), ("middling", 9), ("still", 1)]
    assert told["short.mp4"] == "skipped: too short for a clip of 9 frames, which take 0.56 s at 16 a second"
    assert "too short for 17 frames" in told["middling.mp4"] and "HDR" in told["hdr.mp4"]
    assert told["sound.mp4"] == "skipped: it has no video track"
    assert all("cut off" in told[f"{name}.mp4"] for name in ("no_index", "cut", "empty", "playlist"))
    report = dataset.report()
    assert "3 videos and 1 images as 6 items" in report and "Clips: 3 of 9 frames, 2 of 17 frames" in report
    assert "18 became 17" in report and "no effect from frame_stride" in report


def test_what_a_source_does_not_take_is_named_unless_another_does(tmp_path):
    write_video(tmp_path / "a.mp4", 40)
    put(tmp_path / "b.png")
    assert "set target_frames" in problems(found(tmp_path))["a.mp4"]
    only_videos = found(tmp_path, 5, stills=False)
    assert "only the videos" in problems(only_videos)["b.png"] and "(a.mp4 12%)" in only_videos.report()
    assert not problems(scan([Source(tmp_path), *only_videos.sources]))


def test_without_pyav_videos_are_reported_and_pictures_train(tmp_path, monkeypatch):
    write_video(tmp_path / "a.mp4", 5)
    put(tmp_path / "b.png")
    monkeypatch.setitem(sys.modules, "av", None)
    dataset = found(tmp_path, 5)
    assert len(dataset.items) == 1 and "the Python package av" in problems(dataset)["a.mp4"]


def test_checking_a_video_can_be_stopped_and_is_remembered(tmp_path, monkeypatch):
    write_video(tmp_path / "in/a.mp4", 9)
    asked = iter([False] * 4)
    stopper = Recorder()
    stopper.should_stop = lambda: next(asked, True)
    with pytest.raises(Cancelled):
        scan([Source(tmp_path / "in", clips=ClipSettings((5,)))], stopper)
    first = found(tmp_path / "in", 5, cache=tmp_path / "cache")
    monkeypatch.setitem(sys.modules, "av", None)
    assert found(tmp_path / "in", 5, cache=tmp_path / "cache").items == first.items


def test_a_batch_has_one_length_and_a_video_is_held_out_whole(tmp_path, codec, encoder):
    for name in "abcd":
        write_video(tmp_path / f"in/{name}.mp4", 12)
    put(tmp_path / "in/still.png")
    dataset = found(tmp_path / "in", 1, 5, 9, extraction="chunk", source={"validation_split": 0.4})
    held = {item.path for item in dataset.items if item.held_out}
    assert len(held) == 2 and all(item.held_out == (item.path in held) for item in dataset.items)
    data, batches = build_cache(dataset, encoder, codec, tmp_path / "cache"), epoch_batches(dataset.items, 4, 0, 1)
    lengths = {load_batch(data, samples, NoiseSettings(), 16).latents.shape[2] for samples in batches}
    assert lengths == {1, 2, 3} and len(batches) == steps_per_epoch(dataset.items, 4)


def test_each_entry_is_its_own_clip_and_a_video_is_read_once(tmp_path, codec, encoder, monkeypatch):
    write_video(tmp_path / "in/a.mp4", 22)
    dataset = found(tmp_path / "in", 1, 5, 13, extraction="slide", stride=8, source={"pictures": PictureSettings(True)})
    readings, encodings, read, encode = [], [], rendering.read_frames, codec.encode_frames
    monkeypatch.setattr(rendering, "read_frames", lambda *args: readings.append(args) or read(*args))
    monkeypatch.setattr(codec, "encode_frames", lambda frames: encodings.append(len(frames)) or encode(frames))
    data = build_cache(dataset, encoder, codec, tmp_path / "cache")
    assert len(readings) == 1 and sorted(encodings) == [5, 5, 13, 13, 13, 13] and data.encoded[0] == 16
    for cached in data.items:
        pixels = torch.cat(list(map(to_pixels, frames_of(cached.item))), dim=1)[None]
        for path, shown in zip(cached.all_latents, (pixels, pixels.flip(-1)), strict=True):
            assert error(read_entry(path)[LATENTS], codec.encode(shown)[0]) < 1e-5


def test_exactly_what_has_changed_is_cached_again(tmp_path, codec, encoder):
    class Starts:
        identity, from_first_frame, seen = "starts", True, []

        def encode(self, pixels, frames):
            self.seen.append((number_of(Image.fromarray(((pixels[0] + 1) * 127.5).byte().numpy())), frames))
            return {"mean": pixels.mean()}

    def cached(*lengths, **settings):
        dataset = found(tmp_path / "in", *lengths, extraction="chunk", **settings)
        return build_cache(dataset, encoder, codec, tmp_path / "cache", control=Starts())

    write_video(tmp_path / "in/a.mp4", 10)
    write_video(tmp_path / "in/b.mp4", 9)
    assert cached(5).encoded[0] == 3 and Starts.seen == [(0, 5), (5, 5), (0, 5)]
    assert cached(5).encoded[0] == 0 and cached(5, 9).encoded[0] == 2 and cached(5, rate=8).encoded[0] == 2
    write_video(tmp_path / "in/b.mp4", [numbered(7)] * 9)
    data = cached(5)
    assert data.encoded[0] == 1 and Starts.seen[-1] == (7, 5)
    prune(tmp_path / "cache", 0)
    assert not any(path.exists() for path in data.files())

    dataset = found(tmp_path / "in", 5)
    write_video(tmp_path / "in/a.mp4", 11)
    with pytest.raises(AnimaError, match=r"a\.mp4 changed after it was checked"):
        build_cache(dataset, encoder, codec, tmp_path / "cache")


def test_the_sheet_shows_four_frames_of_each_clip(tmp_path):
    write_video(tmp_path / "a.mp4", 30)
    sheet = contact_sheet(found(tmp_path, 13, extraction="chunk"))
    for left, start in ((12, 0), (264, 13)):
        corners = ((left + x, 70 + y) for y in (0, 90) for x in (0, 120))
        assert [number_of(sheet.crop((x, y, x + 120, y + 90))) for x, y in corners] == list(range(start, start + 13, 4))


def test_musubi_tuners_dataset_file_is_read_and_written_back(tmp_path, observer):
    write_video(tmp_path / "mixed/a.mp4", 40, 30, caption="moves")
    put(tmp_path / "mixed/b.png", caption="stands")
    (tmp_path / "list.jsonl").write_text(json.dumps({"video_path": str(tmp_path / "mixed/a.mp4"), "caption": "listed"}))
    (tmp_path / "set.toml").write_text(
        "[general]\nresolution = [64, 56]\ncaption_extension = '.txt'\nbatch_size = 2\nenable_bucket = true\n"
        "[[datasets]]\nimage_directory = 'mixed'\ncache_directory = 'theirs'\nnum_repeats = 3\n"
        "[[datasets]]\nvideo_directory = 'mixed'\ntarget_frames = [1, 25]\nframe_extraction = 'head'\n"
        "[[datasets]]\nvideo_jsonl_file = 'list.jsonl'\nframe_extraction = 'full'\nsource_fps = 32.0\n"
    )
    sources = read_dataset_file(tmp_path / "set.toml", observer.note)
    items = scan(sources).items
    told = [(item.caption, item.frames, item.repeats) for item in items]
    assert told == [("stands", 1, 3), ("moves", 1, 1), ("moves", 25, 1), ("listed", 17, 1)]
    assert numbers(items[2]) == list(range(25)) and numbers(items[3]) == list(range(0, 34, 2))
    assert "No effect from cache_directory" in observer.text and "64x56 is taken as 64x48" in observer.text
    (tmp_path / "again.toml").write_text(dataset_file_text(sources))
    assert read_dataset_file(tmp_path / "again.toml", observer.note) == sources


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("image_directory = '.'", "has both image_directory and video_directory"),
        ("target_frames = [0]", "target_frames must be from 1"),
        ("target_frames = 'many'", "must be whole numbers"),
        ("frame_extraction = 'middle'", "one of: head, chunk, slide"),
        ("frame_stride = 0", "frame_stride must be at least 1"),
        ("target_fps = -1", "target_fps must be 0, or up to"),
        ("target_frame = 5", "Did you mean 'target_frames'"),
        ("multiple_target = true", "not supported"),
    ],
)
def test_a_fault_in_it_is_named(tmp_path, lines, message):
    (tmp_path / "set.toml").write_text(f"[[datasets]]\nvideo_directory = '.'\n{lines}\n")
    with pytest.raises(AnimaError, match=message):
        read_dataset_file(tmp_path / "set.toml", print)


def test_check_shows_clips(anima, tmp_path):
    write_video(tmp_path / "in/a.mp4", 40, caption="a")
    assert "Clips: 1 of 33 frames" in anima("check", "in", "--resolution", 64, "--sheet", "sheet.png").out
    put(tmp_path / "in/b.png", caption="b")
    items = json.loads(anima("check", "in", "--frames", "9,17", "--json").out)["items"]
    assert [item.get("frames") for item in items] == [9, 17, None]
    assert "is a video" in anima("check", "in/a.mp4", status=2).err


def test_videos_can_be_uploaded(tmp_path):
    video = write_video(tmp_path / "a.mp4", 5, caption="a")
    given = [Incoming(p.name, p.stat().st_size, lambda p=p: p.open("rb")) for p in (video, video.with_suffix(".txt"))]
    receipt = store_uploads(tmp_path / "set", given, 10**6)
    assert (receipt.videos, receipt.pictures, receipt.others) == (1, 0, 1) and found(tmp_path / "set", 5).has_clips


def test_a_list_without_suffixes_means_the_picture_of_that_name(tmp_path):
    write_video(tmp_path / "a.mp4", 5)
    put(tmp_path / "a.png")
    (tmp_path / "meta.json").write_text('{"a": "caption"}')
    assert [item.path.name for item in scan([Source(tmp_path, metadata_file=tmp_path / "meta.json")]).items] == [
        "a.png"
    ]

import shutil
import uuid

import pytest
import torch
from safetensors.torch import save_file

from anima_core.demo.install import install_demo
from anima_core.families.anima.config import AnimaConfig
from anima_core.families.anima.dit import AnimaDiT

from ..conformance import synth
from ..helpers import HOST_DIR, draw_pictures
from ..videos import moving_square, write_video
from .browser import CHROMIUM, FLAGS, Canvas
from .server import Host, host_python


@pytest.fixture(scope="session")
def new_host(tmp_path_factory):
    if host_python() is None:
        pytest.skip(f"no ComfyUI with its own .venv at {HOST_DIR}; set COMFYUI_DIR")
    hosts = []

    def start(**options):
        hosts.append(Host(tmp_path_factory.mktemp("comfyui")))
        install_demo(hosts[-1].base)
        hosts[-1].start(**options)
        return hosts[-1]

    yield start
    for host in hosts:
        host.stop()
        shutil.rmtree(host.base, ignore_errors=True)


@pytest.fixture(scope="session")
def host(new_host):
    return new_host()


@pytest.fixture
def name():
    """A name that no other test uses, since they share one host."""
    return f"t{uuid.uuid4().hex[:8]}"


@pytest.fixture
def folder(host, name):
    return draw_pictures(host.base / "input" / name, 3, seed=name)


@pytest.fixture(scope="session")
def narrow_model(stand_in):
    """The smallest DiT that the stock loader takes, which has the full-size adapter."""
    with torch.device("meta"):
        model = AnimaDiT(AnimaConfig(width=192, head_width=12, mlp_width=768, depth=10))
    path = stand_in.folder / "narrow.safetensors"
    save_file({f"net.{key}": synth.tensor(key, p.shape) for key, p in model.named_parameters()}, path)
    return path


@pytest.fixture(scope="session")
def stock_files(host, stand_in, narrow_model):
    """The smallest files that the stock loaders take. Qwen3 must have its real size."""
    return {
        "model": host.add_model("diffusion_models", narrow_model),
        "text_encoder": host.add_model("text_encoders", stand_in("qwen3_06b")),
        "vae": host.add_model("vae", stand_in("vae_small")),
    }


@pytest.fixture(scope="session")
def wan(host, wan_files):
    """The names of Wan's stand-ins in the host."""
    places = {"umt5": "text_encoders", "clip": "clip_vision", "vae": "vae", "toy_vae": "vae"}
    names = {name: host.add_model(kind, getattr(wan_files, name)) for name, kind in places.items()}
    return names | {kind: host.add_model("diffusion_models", wan_files.model(kind)) for kind in ("t2v", "i2v")}


@pytest.fixture
def video_folder(host, name):
    for index, colour in enumerate(("red", "blue")):
        frames = moving_square((12, 20 + 20 * index), (4, 0), 10, colour)
        write_video(host.base / f"input/{name}/{colour}.mp4", frames, caption=f"a {colour} square")
    return host.base / "input" / name


@pytest.fixture
def canvas(host):
    """Opens ComfyUI's page with some settings. No script of ours may fail there."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not CHROMIUM:
        pytest.skip("no Chromium; put it on the PATH, or set CHROMIUM")
    opened = []
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=FLAGS)

        def open_page(vue=False, theme="dark", **more):
            settings = {"Comfy.VueNodes.Enabled": vue, "Comfy.ColorPalette": theme}
            opened.append(Canvas(browser, host, **settings, **more))
            return opened[-1]

        yield open_page
        browser.close()
    host.call("/interrupt", {})
    host.wait_until_idle()
    assert not any(page.our_errors for page in opened)

"""A real ComfyUI on loopback, with its files in a folder of its own."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.request
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from safetensors.torch import load_file

from anima_core.interop.comfyui.graph import Graph

from ..helpers import HOST_DIR, ROOT

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def host_python():
    places = (HOST_DIR / venv / name for venv in (".venv", "venv") for name in ("bin/python", "Scripts/python.exe"))
    return next((path for path in places if path.exists()), None) if (HOST_DIR / "main.py").exists() else None


class Flow(Graph):
    """A graph under test. `keep` marks a value to bring back."""

    def __init__(self):
        super().__init__()
        self.kept = {}

    def keep(self, **links):
        for name, link in links.items():
            self.kept[name] = f"{uuid.uuid4().hex}.safetensors"
            self.add("ProbeKeep", value=link, file=self.kept[name])


@dataclass
class Outcome:
    history: dict
    kept: dict
    log: str
    refusals: list = field(default_factory=list)
    """Each with its node's class, its input and its message, if the workflow was refused when it was queued."""

    def _event(self, name):
        return next((data for kind, data in self.history["status"]["messages"] if kind == name), None)

    @property
    def error(self):
        return "\n".join(m for _, _, m in self.refusals) or (self._event("execution_error") or {}).get(
            "exception_message"
        )

    @property
    def interrupted(self):
        return self._event("execution_interrupted") is not None

    def ran(self, node):
        return str(node.id) not in self._event("execution_cached")["nodes"]

    def text(self, node):
        return "\n".join(self.history["outputs"][str(node.id)]["text"])

    def __getitem__(self, name):
        tensors = self.kept[name]
        return tensors.get("samples", tensors.get("value", tensors))


class Host:
    MAX_UPLOAD_MB = 5

    def __init__(self, base):
        self.base, self.log_file = base, base / "host.log"
        pack = base / "custom_nodes/anima-nodes"
        for name in ("anima_core", "locales", "nodes", "workflows"):
            shutil.copytree(ROOT / name, pack / name, ignore=shutil.ignore_patterns("__pycache__"))
        for name in ("__init__.py", "pyproject.toml"):
            shutil.copy(ROOT / name, pack)
        shutil.copytree(Path(__file__).with_name("probe"), base / "custom_nodes/probe")
        shutil.copy(Path(__file__).parents[1] / "surveys.py", base / "custom_nodes/probe")
        for name in ("models/loras", "input", "output", "user", "listed"):
            (base / name).mkdir(parents=True)
        (base / "paths.yaml").write_text(f"tests:\n  anima_datasets: {json.dumps(str(base / 'listed'))}\n")

    def start(self, flags=("--cpu",), machine=None):
        """`machine` names a simulated one."""
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        command = [
            host_python(),
            *([Path(__file__).with_name("simulated_main.py"), machine] if machine else ["main.py"]),
        ]
        command += [*flags, "--listen", "127.0.0.1", "--port", str(port)]
        command += ["--base-directory", self.base, "--extra-model-paths-config", self.base / "paths.yaml"]
        command += ["--database-url", "sqlite:///:memory:", "--disable-api-nodes", "--disable-auto-launch"]
        command += ["--max-upload-size", str(self.MAX_UPLOAD_MB)]
        with self.log_file.open("ab") as log:
            env = {**os.environ, "HF_HUB_OFFLINE": "1", "WANDB_ERROR_REPORTING": "false", "PYTHONUNBUFFERED": "1"}
            self.process = subprocess.Popen(command, cwd=HOST_DIR, stdout=log, stderr=log, env=env)
        self.wait_for(self._answers, 300)
        self.version = self.call("/system_stats")["system"]["comfyui_version"]
        self.schemas = self.call("/object_info")
        assert "AnimaLoader" in self.schemas, self.log()

    @property
    def is_oldest(self):
        return self.version.startswith("0.29.")

    def stop(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        try:
            return self.call("/system_stats")
        except OSError:
            return False

    def log(self, start=0):
        return self.log_file.read_bytes()[start:].decode(errors="replace")

    def wait_for(self, condition, seconds=300):
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            assert self.process.poll() is None and time.monotonic() < deadline, self.log()[-4000:]
            time.sleep(0.05)
        return result

    def send(self, path, data=None, content_type="application/json"):
        """The status, and the JSON of the answer."""
        try:
            with _direct.open(urllib.request.Request(self.url + path, data, {"Content-Type": content_type})) as answer:
                return answer.status, json.loads(answer.read() or "null")
        except urllib.error.HTTPError as error:
            text = error.read().decode()
            return error.code, json.loads(text) if text.startswith("{") else text

    def call(self, path, body=None):
        status, answer = self.send(path, None if body is None else json.dumps(body).encode())
        assert status == 200, (path, answer)
        return answer

    def wait_until_idle(self):
        self.wait_for(lambda: not self.call("/prompt")["exec_info"]["queue_remaining"])

    def add_model(self, kind, path):
        target = self.base / "models" / kind / path.name
        target.parent.mkdir(exist_ok=True)
        if not target.exists():
            os.link(path, target)
        return path.name

    def run(self, flow, *, fails=False, meanwhile=None, seconds=300, extra=None):
        """Run a `Flow` or an API-format workflow. `meanwhile` is called once it is queued."""
        prompt = flow.for_api(self.schemas) if isinstance(flow, Flow) else flow
        start = self.log_file.stat().st_size
        status, queued = self.send("/prompt", json.dumps({"prompt": prompt, "extra_data": extra or {}}).encode())
        if status != 200 or queued["node_errors"]:
            assert fails and queued["node_errors"], queued
            self.wait_until_idle()  # the host runs the outputs that have no fault
            faults = ((node, error) for node in queued["node_errors"].values() for error in node["errors"])
            return Outcome(
                {}, {}, "", [(n["class_type"], e["extra_info"].get("input_name"), e["details"]) for n, e in faults]
            )
        if meanwhile:
            meanwhile()
        (history,) = self.wait_for(lambda: self.call(f"/history/{queued['prompt_id']}"), seconds).values()
        assert (history["status"]["status_str"] != "success") == fails, self.log(start)[-5000:]
        files = {} if fails else getattr(flow, "kept", {})
        return Outcome(history, {n: load_file(self.base / "output" / f) for n, f in files.items()}, self.log(start))

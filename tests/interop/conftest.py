import json

import pytest

from anima_core.base.errors import AnimaError
from anima_core.interop.run_file import read_run_file


@pytest.fixture
def read_config(tmp_path, observer):
    """Reads text as a TOML run file, or a dict as a JSON one."""

    def read(content, name="run.toml", encoding="utf-8", **flags):
        file = tmp_path / ("run.json" if isinstance(content, dict) else name)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes((json.dumps(content) if isinstance(content, dict) else content).encode(encoding))
        return read_run_file(file, observer.note, flags=flags)

    return read


@pytest.fixture
def refusal(read_config):
    def message(*args, **kwargs):
        with pytest.raises(AnimaError) as raised:
            read_config(*args, **kwargs)
        return str(raised.value)

    return message

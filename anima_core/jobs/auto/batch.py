"""One LoRA for each subfolder. A bad folder or a failed run stops no other."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TypeVar

from ...base.callbacks import Observer, ignore, stop_if_asked
from ...base.errors import AnimaError, first_line, require, some_of
from ...base.files import WriteError
from ...base.messages import say
from ...base.paths import folded, readable
from ...data.intake.names import is_subject
from ...data.sources.folders import is_clutter
from ...data.sources.repeats import read_folder_names
from ...pipeline.models import Models
from ...runs.overview import record_failure
from ..caching import scan_run
from .planning import plan_run
from .request import Places, Request, name_for

Result = TypeVar("Result")


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not is_clutter(path.name))


def requests_in(request: Request, note: Callable[[str], None]) -> list[Request]:
    """Each subfolder's name, less any repeats, is its LoRA's name and its trigger word."""
    folders = _subfolders(request.folder)
    require(
        bool(folders),
        say("{folder} has no subfolders. Put each subject's images into one of its name.", folder=request.folder),
    )
    if loose := [path.name for path in sorted(request.folder.iterdir()) if is_subject(path.name)]:
        note(say("Images outside the subfolders are not trained: {names}.", names=some_of(loose)))
    readings = read_folder_names(folder.name for folder in folders)
    requests: dict[str, Request] = {}
    for folder in folders:
        named = readings[folder.name].named if folder.name in readings else None
        trigger = readable(named[2] if named else folder.name).replace(",", " ")
        usual = name_for(request.kind, trigger)
        name = next(one for n in count(1) if folded(one := usual if n == 1 else f"{usual}-v{n}") not in requests)
        requests[folded(name)] = replace(request, folder=folder, trigger=trigger, name=name, each=False)
    return list(requests.values())


def for_each_subfolder(
    request: Request, models: Models, places: Places, observer: Observer, make: Callable[[Request], Result]
) -> dict[str, Result | AnimaError]:
    """Check all folders, and then call `make` for each good one. Returns each one's result or error, by its name."""
    requests = requests_in(request, observer.note)
    outcomes: dict[str, Result | AnimaError] = {}

    @contextmanager
    def passing_over(name: str) -> Iterator[None]:
        try:
            yield
        except WriteError:
            raise
        except (AnimaError, RuntimeError) as error:
            text = str(error) if isinstance(error, AnimaError) else first_line(error)
            if "\n" in text:
                text = " ".join(text.split())
            outcomes[name] = AnimaError(text)
            record_failure(places.runs, name, text)
            observer.note(say("{name} has failed, and the others go on: {text}", name=name, text=text))

    plan_run(requests[0], models, places, None, ignore)  # a wrong key is no fault of a folder
    for one in requests:
        with passing_over(one.name):
            scan_run(plan_run(one, models, places, None, ignore), models.family, observer, places.may_read)
            record_failure(places.runs, one.name, "")
    good = [one for one in requests if one.name not in outcomes]
    for number, one in enumerate(good, 1):
        stop_if_asked(observer)
        observer.note(say("LoRA {number} of {count}: {name}", number=number, count=len(good), name=one.name))
        with passing_over(one.name):
            outcomes[one.name] = make(one)
    return {one.name: outcomes[one.name] for one in requests}

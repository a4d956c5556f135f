"""Choosing a run's output paths: a finished run's, a resumable run's, or new ones as `name`, `name_2` and so on."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ...base.callbacks import Observer
from ...base.errors import AnimaError, require
from ...base.files import may_write, numbered, sweep
from ...base.locks import locked
from ...base.messages import say
from ...base.notes import Kind, Note
from ...data.sources.outputs import PREVIEW_FOLDER
from ...runs.files import metadata_of, preview_files, steps_in, weight_files
from ...runs.folder import RunFolder
from ...runs.log import read_log
from ...runs.record import FAILED, FINISHED, REVISION, TRAINING, RunRecord, ancestors_of, name_lock, records_named
from ...weights.metadata import FORM_KEY, PLANNED_KEY
from ...weights.tensor_file import SUFFIX
from ..identity import Identity
from ..schedule import Schedule
from .portable import HELD_OUT, Portable, differences, is_same_run

TO_GO_ON = say("To train it further, set another number of steps.")


class OutputPaths(NamedTuple):
    record: RunRecord
    is_finished: bool = False
    state: Path | None = None
    """The training state to resume from. It is another run's, if that one is being extended."""
    message: str = ""
    ends_at: int | None = None
    """The step of an early finish, if the result is only being saved again."""
    why_new: str = ""
    """Why no other run of its name is resumed."""
    validates_alike: bool = False
    """The state comes from another machine, which validated on the same images under other cache names."""

    @property
    def result(self) -> Path:
        return self.record.result


def _state_step(run: RunRecord) -> int:
    return steps_in(run.own_metadata(run.state))


def _ended(run: RunRecord) -> tuple[int, int] | None:
    """The step at which a run finished, and its planned steps. Its result may have been moved away."""
    if result := run.own_metadata(run.saved):
        return steps_in(result), steps_in(result, PLANNED_KEY) or steps_in(result)
    return (_state_step(run), run.planned_steps) if run.is_finished else None


def _has_its_place(run: RunRecord) -> bool:
    return not run.result.exists() and may_write(run.path, run.is_own_record)


def _can_start_over(run: RunRecord, new: RunRecord) -> bool:
    """Whether a run's name can be reused: it trained no step, or the same run was killed before its first state."""
    if not run.is_own_record(run.path) or _ended(run) or run.result.exists() or run.state.exists():
        return False
    if run.status in (TRAINING, FAILED) and all(
        getattr(run, name) == getattr(new, name) for name in ("identity", "planned_steps", "parent")
    ):
        return True
    has_trained = any(entry.get("loss") is not None and entry["step"] > run.first_step for entry in read_log(run.log))
    return not has_trained and not any(weight_files(run.result))


def is_free(run: RunRecord) -> bool:
    files = run.path.exists() or run.log.exists() or any(weight_files(run.result))
    return not files and not any(preview_files(run.result))


def _placed(new: RunRecord, runs: list[RunRecord]) -> RunRecord:
    """Give the record the first number that is free, or that belongs to a run which can start over."""
    known = {run.result: run for run in runs}
    for result in numbered(new.result.parent, new.name, SUFFIX):
        if (earlier := known.get(result)) and _can_start_over(earlier, new):
            return replace(new, result=result, id=earlier.id, digests=earlier.digests)
        if is_free(record := replace(new, result=result)):
            break
    return record


def _is_own(run: RunRecord, identity: Identity, portable: Portable) -> bool:
    return run.identity == identity.key or is_same_run(portable, run.portable)


def _why_anew(runs: list[RunRecord], identity: Identity, portable: Portable, total: int) -> str:
    for run in runs:
        if run.state.exists() and not metadata_of(run.state):
            return say("{name} cannot be read", name=run.state.name)
        if _is_own(run, identity, portable):
            for path in (run.state, run.saved):
                if steps_in(run.own_metadata(path)) > total:
                    return say(
                        "{name} is past step {total} already, and a run cannot go back", name=path.name, total=total
                    )
            return say(
                "{text} has no {name} to go on from",
                text=run.result.name if run.saved.exists() else run.result.stem,
                name=run.state.name,
            )
    for run in reversed(runs):
        since = "the export" if run.is_waiting else run.result.stem
        if run.portable and portable:
            return say("since {since}, {differences}", since=since, differences=differences(portable, run.portable))
        if run.recipe:
            return say(
                "since {since}, {differences}", since=since, differences=identity.differences(run.recipe, run.images)
            )
    return say("other files have the name")


def _to_continue(runs: list[RunRecord], identity: Identity) -> Path | None:
    """The latest LoRA's last weights, if only the dataset has changed since."""
    if runs and "rank" in runs[-1].recipe and identity.differs_only_in_data(runs[-1].recipe):
        return next((path for path in weight_files(runs[-1].result) if path.suffix == SUFFIX), None)
    return None


def _finished(own: list[RunRecord], form: str, total: int) -> OutputPaths | None:
    saved = [(ended, run) for run in own if run.own_metadata(run.saved).get(FORM_KEY) == form if (ended := _ended(run))]
    for (step, planned), run in sorted(saved, key=lambda pair: -pair[0][0]):
        if total not in (step, planned):
            continue
        if run.status != FINISHED and planned == total and _state_step(run) == step:
            message = say("{name} is saved. Making up for what its stop cut short.", name=run.saved.name)
            return OutputPaths(replace(run, status=TRAINING), False, run.state, message, step if step < total else None)
        early = say(
            "This run was finished early, at step {step} of {total}: {saved}. {to_go_on}",
            step=step,
            total=total,
            saved=run.saved,
            to_go_on=TO_GO_ON,
        )
        message = early if step < total else say("This run is already finished: {saved}", saved=run.saved)
        return OutputPaths(run, True, None, Note(message, Kind.RUN_ENDING))
    return None


def _going_on(run: RunRecord, new: RunRecord, runs: list[RunRecord]) -> OutputPaths:
    """Resume `run`. A finished run keeps its files as they are, so its extension is a new run."""
    step = _state_step(run)
    total = new.planned_steps
    ended = _ended(run)
    ends_at = step if step < total and ended == (step, total) else None
    is_done = step == total or bool(ends_at)
    if _has_its_place(run) and not run.owns(run.saved) and (is_done or not ended):
        parent = run.parent or next((ancestor.id for ancestor in ancestors_of(run)), "")
        record = replace(run, parent=parent, recipe=new.recipe, planned_steps=total, status=TRAINING, saved_as="")
        record.identity = new.identity
        record.portable = run.portable and (new.portable or run.portable)
        return OutputPaths(
            record,
            False,
            run.state,
            say("Resuming {stem} from step {step} of {total}.", stem=run.result.stem, step=step, total=total),
            ends_at,
        )
    record = _placed(replace(new, parent=run.id, first_step=step, revision=run.revision), runs)
    doing = (
        say("Saving {name} anew", name=run.saved.name)
        if is_done
        else say("Extending {name} from step {step} to {total}", name=run.saved.name, step=step, total=total)
    )
    if not ended:
        doing = say(
            "Another file has taken {stem}'s name. Resuming it from step {step} of {total}",
            stem=run.result.stem,
            step=step,
            total=total,
        )
    return OutputPaths(
        record, False, run.state, say("{doing}, as {name}.", doing=doing, name=record.result.name), ends_at
    )


def _with_changed_data(run: RunRecord, new: RunRecord, runs: list[RunRecord], identity: Identity) -> OutputPaths:
    """Go on from a run's state as a new run, so that its own files stay true to what they were trained on."""
    step = _state_step(run)
    why = identity.differences(run.recipe, run.images)
    require(
        identity.differs_only_in_data(run.recipe) and step < new.planned_steps,
        say(
            "{stem} cannot resume from step {step} of {planned_steps}: {why}. Undo that, or press Run to "
            "train from the beginning.",
            stem=run.result.stem,
            step=step,
            planned_steps=new.planned_steps,
            why=why,
        ),
    )
    record = _placed(replace(new, parent=run.id, first_step=step), runs)
    message = say(
        "Since {stem} stopped, {why}. It goes on from step {step} with that, as {result}.",
        stem=run.result.stem,
        why=why,
        step=step,
        result=record.result.stem,
    )
    return OutputPaths(record, False, run.state, message)


def _from_elsewhere(paths: OutputPaths, run: RunRecord, identity: Identity, portable: Portable) -> OutputPaths:
    before = run.recipe.get("precision")
    now = identity.recipe["precision"]
    change = (
        ""
        if before in (None, now)
        else say(" It was trained in {before} so far, and continues in {now}.", before=before, now=now)
    )
    is_alike = run.portable.get(HELD_OUT) == portable[HELD_OUT]
    return paths._replace(message=paths.message + change, validates_alike=is_alike)


def _require_resumed(runs: list[RunRecord], identity: Identity, portable: Portable, total: int) -> None:
    """Progress that was exported to be resumed is never passed over, as that would waste a rented GPU's hours."""
    for run in runs:
        if run.is_waiting and run.first_step:
            raise AnimaError(
                f"{run.name} was exported at step {run.first_step}, and cannot resume: "
                f"{_why_anew([run], identity, portable, total)}. "
                "Undo that, or set another output_name to train from the beginning."
            )


def portable_if_needed(folder: Path, name: str, identity: Identity, compute: Callable[[], Portable]) -> Portable:
    """Computing it reads the model files, so that is done only among runs that have been exported."""
    runs = records_named(folder, name)
    return compute() if any(run.is_exported or (run.portable and run.identity != identity.key) for run in runs) else {}


def find_output_paths(
    folder: Path,
    name: str,
    identity: Identity,
    form: str,
    total: int,
    portable: Portable | None = None,
    resume: str = "",
) -> OutputPaths:
    """Choose the paths without writing anything. `form` is from `form_of`, and `resume` is that of `train`."""
    runs = records_named(folder, name)
    portable = portable or {}
    own = [run for run in runs if _is_own(run, identity, portable)]
    if finished := _finished(own, form, total):
        return finished
    new = RunRecord(folder / f"{name}{SUFFIX}", uuid.uuid4().hex, name, identity.key, dict(identity.recipe))
    new.planned_steps = total
    new.is_exported = any(run.is_exported for run in runs)
    new.revision = REVISION
    new.images = identity.images
    new.portable = dict(portable) if new.is_exported else {}
    if usable := [run for run in own if 0 < _state_step(run) <= total]:
        run = max(reversed(usable), key=lambda run: (_state_step(run), not _ended(run)))
        paths = _going_on(run, new, runs)
        return paths if run.identity == identity.key else _from_elsewhere(paths, run, identity, portable)
    for run in runs:
        if run.result.stem == resume and _state_step(run):
            return _with_changed_data(run, new, runs, identity)
    _require_resumed(runs, identity, portable, total)
    record = _placed(new, runs)
    if record.result.stem == name:
        return OutputPaths(record)
    earlier = [run for run in runs if run.id != record.id]
    why = _why_anew(earlier, identity, portable, total)
    message = say("This starts as a new run, {stem}: {why}.", stem=record.result.stem, why=why)
    if not own and (weights := _to_continue(earlier, identity)):
        offer = f"To go on from its last weights instead, stop this, and add --network_weights {weights}"
        message = Note(f"{message} {offer}", Kind.DATA_CHANGED, [weights.name], message)
    return OutputPaths(record, message=message, why_new=why)


def choosing_names(folder: Path, observer: Observer) -> AbstractContextManager[bool]:
    """One lock for all names, because `a` may want the paths of `a_2`."""
    return locked(folder / ".runs.claim", observer, say("starting a run"))


@contextmanager
def claim_output_paths(
    schedule: Schedule,
    identity: Identity,
    form: str,
    origin: dict[str, Any],
    observer: Observer,
    identify_portably: Callable[[], Portable] = dict,
    resume: str = "",
) -> Iterator[OutputPaths]:
    """Find the run's paths, keep its name locked, and record how it ends."""
    folder = schedule.settings.output.folder
    name = schedule.settings.output.name
    with locked(name_lock(folder, name), observer, say("training under the name {name}", name=name)) as is_locked:
        if not is_locked:
            observer.note(
                f"{folder} cannot be locked. Start no second run under the name {name} while this one trains, or they "
                "would write the same files."
            )
        portable = portable_if_needed(folder, name, identity, identify_portably)
        with choosing_names(folder, observer):
            for one in (folder, folder / PREVIEW_FOLDER):
                sweep(one)
            paths = find_output_paths(folder, name, identity, form, schedule.total_steps(), portable, resume)
            record = paths.record
            if not paths.is_finished:
                record.steps_per_epoch = schedule.per_epoch
                record.origin = origin
                record.save()
            else:
                RunFolder(record.result).mark_latest()
                if origin and origin != record.origin and record.is_own_record(record.path):
                    with suppress(AnimaError):  # a finished run is reused on a full disk too
                        replace(record, origin=origin).save()
        with nullcontext() if paths.is_finished else record.keeping_status():
            yield paths

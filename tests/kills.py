"""The states that a kill can leave on disk, found without killing anything."""

import os
import shutil

import pytest


def states_during(job, folder, copies):
    """Run `job`, and return a copy of `folder` from before each rename, link or deletion, and one from the end."""
    states = []

    def keep():
        states.append(shutil.copytree(folder, copies / str(len(states)), symlinks=True))

    def watched(function):
        def call(*args, **options):
            if "dir_fd" not in options:  # one state is enough of a tree that is being deleted
                keep()
            return function(*args, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "rename", "link", "unlink", "rmdir"):
            patch.setattr(os, name, watched(getattr(os, name)))
        job()
    keep()
    return states


def abandon(path):
    """Give a temporary file or a work folder the id of a process that is gone."""
    return path.rename(path.with_name(path.name.replace(f"-{os.getpid()}.", "-999999999.")))


def restore(state, folder):
    """Put a state back in its place, as left by a process that is gone."""
    shutil.rmtree(folder)
    shutil.copytree(state, folder, symlinks=True)
    for path in sorted(folder.rglob(f".*-{os.getpid()}.tmp"), reverse=True):
        abandon(path)


def visible(folder):
    """The contents of a folder's files by their relative paths, without hidden ones."""
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in files.items() if "/." not in f"/{name}"}


def litter(folder):
    return list(folder.rglob(".*.tmp"))

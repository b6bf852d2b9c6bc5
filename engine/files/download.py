"""Downloading inputs into the Hub client's cache."""

import glob
import shutil
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from engine.errors import StudioError, writing
from engine.files.hub import HubPath, Repository, explained
from engine.files.model import open_model
from engine.files.names import is_safetensors
from engine.files.publish import Destination, nearest_existing
from engine.files.source import Location
from engine.progress import Progress, Watcher
from engine.units import format_bytes


class NoRoomError(StudioError):
    """The disk cannot take a download."""


def _files_of(path: HubPath, parts: Collection[str] | None) -> list[HubPath]:
    """The files that an input is made of: its repository may hold other variants.

    With `parts`, a folder's other subfolders are left out."""
    if path.is_file() and path.suffix.lower() != ".json":
        return [path, *(path.parent.glob("adapter_config*.json") if is_safetensors(path) else ())]
    model, folder = open_model(path), path if path.is_dir() else path.parent
    files = {*model.side_files().values(), *(header.path for header in model.headers)}
    for component in model.components:
        files.update((folder / component.prefix).glob("*.json"))
    wanted = {folder, *(folder / part for part in parts or ())}
    return sorted(
        file
        for file in files
        if isinstance(file, HubPath) and (parts is None or file.parent in wanted)
    )


def download(
    inputs: Iterable[HubPath],
    parts: Mapping[Location, Collection[str]],
    result: Destination,
    watch: Watcher,
) -> None:
    """Fetch the inputs' files, if that leaves room for the result."""
    files = dict.fromkeys(file for path in inputs for file in _files_of(path, parts.get(path)))
    missing = [file for file in files if not file.cached]
    # After a new commit the cache lacks a file by name, though it may have its content.
    new = [file for file in missing if _fetch(file, dry_run=True).will_download]
    total = sum(file.size_bytes for file in new)
    if new:
        _require_room(new[0], total, result)
    bar = _bar_for(watch, total)
    watch(Progress("Downloading", 0, total))
    for file in missing:
        file.repository.cached[str(file.inner)] = Path(_fetch(file, tqdm_class=bar))
    for repository in {file.repository for file in files if file.repository.is_reachable}:
        _remember(repository)


def _require_room(first: HubPath, size_bytes: int, result: Destination) -> None:
    from huggingface_hub import constants

    cache = Path(first.repository.cache or constants.HF_HUB_CACHE)
    with writing(cache):
        cache.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(cache).free
    if nearest_existing(result.path).stat().st_dev == cache.stat().st_dev:
        free = max(free - sum(result.sizes.values()), 0)
    if size_bytes > free:
        raise NoRoomError(
            f"{first}: the download takes {format_bytes(size_bytes)}, and the disk has "
            f"{format_bytes(free)} free for it. Free some (`hf cache prune`), or set HF_HOME."
        )


def local_path(path: HubPath) -> Path:
    """Where a file or folder is in the cache, once it is downloaded."""
    name, file = next(iter(path.repository.cached.items()))
    return file.parents[name.count("/")] / path.inner


def _fetch(file: HubPath, **options: Any) -> Any:
    from huggingface_hub import hf_hub_download

    repository = file.repository
    options |= {"token": repository.token, "cache_dir": repository.cache}
    with explained(str(file)):
        return hf_hub_download(
            repository.name, str(file.inner), revision=repository.commit, **options
        )


def _remember(repository: Repository) -> None:
    """Have the client note the revision's commit and list of files, for use without the Hub."""
    from huggingface_hub import HfApi, errors, snapshot_download

    access: dict[str, Any] = {"token": repository.token, "cache_dir": repository.cache}
    present = [glob.escape(name) for name in repository.cached]
    # The job in hand does not need it, and goes on if this fails.
    with suppress(StudioError, errors.RevisionResolutionError), explained(repository.name):
        HfApi().resolve_revision(repository.name, revision=repository.revision, **access)
        snapshot_download(
            repository.name,
            revision=repository.commit,
            allow_patterns=present,
            tqdm_class=_bar_for(lambda _: None, 0),
            **access,
        )


def _bar_for(watch: Watcher, total: int) -> Any:
    from tqdm import tqdm

    done = 0

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, iterable: object = None, **_: object) -> None:
            super().__init__(iterable, total=0, disable=True)

        def update(self, n: int = 1) -> None:
            nonlocal done
            done += int(n)
            watch(Progress("Downloading", min(done, total), total))

        def update_transfer(self, *_: object, **__: object) -> None:
            """Without this, a Xet download makes a second bar, and each byte counts twice."""

        set_transfer_postfix_str = update_transfer

    return Bar

"""Files on the Hugging Face Hub, pinned to a commit, that are listed and read like local ones."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from threading import Event
from typing import Any, Literal, Self
from urllib.parse import quote, unquote

from engine.errors import CancelledError, StudioError
from engine.files.references import Reference

Token = str | Literal[False] | None  # None is the token of this machine's user, False is none

TIMEOUT_S = 60  # the client has none of its own

_REFERENCE = re.compile(r"hf://(\w[\w.-]*/\w[\w.-]*)(?:@([^/]+))?(?:/(.+))?")
_HIDDEN_OR_UNSAFE = re.compile(r"^/|(^|/)\.|[\\:]")
_FIRST_BYTES = 1 << 18  # hold most headers and configurations, so they take one request
_LARGEST_WITHOUT_RANGES = 1 << 25
_TRIES = 5


@contextmanager
def explained(subject: str) -> Iterator[None]:
    """Turn the Hub client's failures into a message."""
    import httpx2
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise StudioError(
            f"{subject}: is gated. Accept its terms on the Hub, and give a token "
            "(`hf auth login`, or the token field in the app)."
        ) from error
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
        raise StudioError(
            f"{subject}: the Hub has no such repository or revision, or it is private. Check the "
            "name, or give a token (`hf auth login`, or the token field in the app)."
        ) from error
    except errors.HfHubHTTPError as error:
        raise StudioError(
            f"{subject}: the Hub answered with status {error.response.status_code}. "
            "Check the name and your token's permissions, or try again later."
        ) from error
    except errors.HFValidationError as error:
        raise StudioError(f"{subject}: is no name of a repository. Use owner/repo.") from error
    except errors.OfflineModeIsEnabled as error:
        raise StudioError(
            f"{subject}: needs the Hub, and HF_HUB_OFFLINE is set. Unset it, or give a local path."
        ) from error
    # Xet fails with the built-in kinds, and a proxy's page in place of JSON is a ValueError.
    except (httpx2.HTTPError, OSError, RuntimeError, ValueError) as error:
        raise StudioError(
            f"{subject}: the transfer failed ({type(error).__name__}). "
            "Check the connection and the free disk space, and try again."
        ) from error


@dataclass(eq=False)
class Repository:
    """One commit of a repository. `sizes` lists its files, and `cached` those on this machine.

    Unless `is_listed`, `sizes` has only the cached files, and the repository may hold more."""

    name: str
    revision: str | None
    commit: str
    sizes: dict[str, int | None]
    token: Token = field(repr=False)
    cache: Path | None
    is_reachable: bool = True
    is_listed: bool = True
    cached: dict[str, Path] = field(default_factory=dict)
    first_bytes: dict[str, bytearray] = field(default_factory=dict, repr=False)
    etags: dict[str, str | None] = field(default_factory=dict)


@dataclass(frozen=True, order=True)
class HubPath:
    """A file or folder in a repository, with the methods of `Path` that planners use.

    As a `Source`, it reads ranges over HTTP."""

    repository: Repository
    inner: PurePosixPath

    def __str__(self) -> str:
        revision = f"@{self.repository.revision}" if self.repository.revision else ""
        return "/".join([f"hf://{self.repository.name}{revision}", *self.inner.parts])

    def __truediv__(self, name: str) -> Self:
        return replace(self, inner=self.inner / name)

    @property
    def name(self) -> str:
        return self.inner.name or self.repository.name.partition("/")[2]

    @property
    def stem(self) -> str:
        return self.inner.stem

    @property
    def suffix(self) -> str:
        return self.inner.suffix

    @property
    def parent(self) -> Self:
        return replace(self, inner=self.inner.parent)

    def with_name(self, name: str) -> Self:
        return self.parent / name

    def is_file(self) -> bool:
        return str(self.inner) in self.repository.sizes

    def is_dir(self) -> bool:
        return not self.is_file() and bool(self.glob("*"))

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def glob(self, pattern: str) -> list[Self]:
        start = "".join(f"{part}/" for part in self.inner.parts)
        depth = pattern.count("/") + 1
        below = (n.removeprefix(start) for n in self.repository.sizes if n.startswith(start))
        found = {PurePosixPath(*name.split("/")[:depth]) for name in below}
        return [self / str(path) for path in sorted(found) if path.match(pattern)]

    @property
    def size_bytes(self) -> int:
        from huggingface_hub import get_hf_file_metadata

        sizes, name = self.repository.sizes, str(self.inner)
        if sizes[name] is None:  # mirrors list no sizes
            with explained(str(self)):
                found = get_hf_file_metadata(
                    self._url, self.repository.token, timeout=TIMEOUT_S, retry_on_errors=True
                )
            sizes[name] = found.size
        return sizes[name] or 0

    @property
    def _url(self) -> str:
        from huggingface_hub import hf_hub_url

        return hf_hub_url(self.repository.name, str(self.inner), revision=self.repository.commit)

    @property
    def cached(self) -> Path | None:
        return self.repository.cached.get(str(self.inner))

    def read(self, offset: int, into: memoryview) -> None:
        if offset + len(into) > _FIRST_BYTES:
            self.fetch(offset, into)
            return
        known, name = self.repository.first_bytes, str(self.inner)
        if name not in known:
            start = bytearray(min(self.size_bytes, _FIRST_BYTES))
            self.fetch(0, memoryview(start))
            known[name] = start
        into[:] = known[name][offset : offset + len(into)]

    def fetch(self, offset: int, into: memoryview, cancelled: Event | None = None) -> None:
        """Fill a buffer by one request. If that breaks off, the next asks for the rest."""
        import httpx2

        if not self.repository.is_reachable:
            raise StudioError(
                f"{self}: is not in the cache, and the Hub cannot be reached. "
                "Check the connection, and that HF_HUB_OFFLINE is not set."
            )
        done = failures = 0
        with explained(str(self)):
            while done < len(into):
                before = done
                for piece in self._request(offset + done, offset + len(into)):
                    into[done : done + len(piece)] = piece
                    done += len(piece)
                if cancelled and cancelled.is_set():
                    raise CancelledError("Cancelled.")
                failures = 0 if done > before else failures + 1
                if failures == _TRIES:
                    raise httpx2.ReadError("the connection keeps breaking off")
                if failures:
                    time.sleep(2 ** (failures - 1))

    def _request(self, start: int, stop: int) -> Iterator[bytes]:
        """As much of a range as arrives. The client waits and retries as the Hub's limits ask."""
        import httpx2
        from huggingface_hub import hf_raise_for_status
        from huggingface_hub.utils import (  # type: ignore[attr-defined]
            build_hf_headers,
            http_stream_backoff,
        )

        headers = build_hf_headers(token=self.repository.token)
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        # The caller retries a broken connection. The client would close those of all threads.
        with (
            suppress(httpx2.TransportError),
            http_stream_backoff(
                "GET", self._url, headers=headers, timeout=TIMEOUT_S, retry_on_exceptions=()
            ) as response,
        ):
            hf_raise_for_status(response)
            position = self._first_byte(response.headers, start)
            for piece in response.iter_bytes():
                yield piece[max(start - position, 0) : max(stop - position, 0)]
                position += len(piece)
                if position > stop:
                    return

    def _first_byte(self, headers: Mapping[str, str], wanted: int) -> int:
        """Where in the file an answer begins. Small files are sent whole, whatever the range."""
        sent = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", headers.get("Content-Range", ""))
        first = int(sent[1]) if sent else 0
        size = int(sent[2] if sent else headers.get("Content-Length", self.size_bytes))
        etag = self.repository.etags.setdefault(str(self.inner), headers.get("ETag"))
        if size != self.size_bytes or etag != headers.get("ETag"):
            raise StudioError(f"{self}: changed on the Hub while it was being read. Try again.")
        if not 0 <= wanted - first <= _LARGEST_WITHOUT_RANGES:
            raise StudioError(
                f"{self}: the server does not send the ranges that are asked for. "
                "Download the file, and give its path."
            )
        return first


@dataclass(frozen=True)
class HubClient:
    """Access to the Hub with one person's token.

    On a shared deployment, `caches` give a job's own folder for each of a visitor's references."""

    token: Token = field(default=None, repr=False)
    caches: Mapping[Any, Path] = field(default_factory=dict)
    _opened: dict[tuple[object, ...], Repository] = field(default_factory=dict, repr=False)

    def open(self, reference: Reference) -> HubPath:
        """Look up `hf://owner/repo[@revision]/path`. Each revision is resolved only once."""
        match = _REFERENCE.fullmatch(reference)
        if match is None:
            raise StudioError(
                f"{reference}: is no Hub reference. Use hf://owner/repo[@revision]/path."
            )
        key = match[1], match[2] and unquote(match[2]), self.caches.get(reference)
        if key not in self._opened:
            with explained(reference):
                self._opened[key] = self._look_up(*key)
        path = HubPath(self._opened[key], PurePosixPath(match[3] or ""))
        if not path.exists():
            raise StudioError(
                f"{reference}: the repository has no such file or folder. Check the path."
            )
        return path

    def _look_up(self, name: str, revision: str | None, cache: Path | None) -> Repository:
        import httpx2
        from huggingface_hub import errors, try_to_load_from_cache

        # What the cache holds may be private, so only the machine's own user reads it unasked.
        owns_cache = self.token is None
        try:
            repository = _list_on_hub(name, revision, self.token, cache)
        except (httpx2.TransportError, errors.OfflineModeIsEnabled):
            in_cache = _list_in_cache(name, revision) if owns_cache else None
            if in_cache is None:
                raise
            repository = in_cache
        sizes, commit = repository.sizes, repository.commit
        for file in list(filter(_HIDDEN_OR_UNSAFE.search, sizes)):
            del sizes[file]
        if owns_cache:
            found = {file: try_to_load_from_cache(name, file, cache, commit) for file in sizes}
            repository.cached = {file: Path(p) for file, p in found.items() if isinstance(p, str)}
        return repository


def _list_on_hub(name: str, revision: str | None, token: Token, cache: Path | None) -> Repository:
    """The commit that a revision stands for, with the size of each of its files."""
    from huggingface_hub import ModelInfo, constants, hf_raise_for_status
    from huggingface_hub.utils import build_hf_headers, http_backoff  # type: ignore[attr-defined]

    # This is `model_info`, which does not wait for the Hub's limits.
    at = f"/revision/{quote(revision, safe='')}" if revision else ""
    url, headers = f"{constants.ENDPOINT}/api/models/{name}{at}", build_hf_headers(token=token)
    response = http_backoff(
        "GET", f"{url}?blobs=true", headers=headers, timeout=TIMEOUT_S, retry_on_exceptions=()
    )
    hf_raise_for_status(response)
    info = ModelInfo(**response.json())  # type: ignore[no-untyped-call]
    sizes = {file.rfilename: file.size for file in info.siblings or ()}
    return Repository(name, revision, str(info.sha), sizes, token, cache)


def _list_in_cache(name: str, revision: str | None) -> Repository | None:
    """The same as of the last download, if there was one."""
    from huggingface_hub import errors, get_cached_repo_tree, snapshot_download

    try:
        folder = Path(
            snapshot_download(name, revision=revision, local_files_only=True, allow_patterns=[])
        )
    except errors.LocalEntryNotFoundError:
        return None
    files = filter(Path.is_file, folder.rglob("*"))
    sizes: dict[str, int | None] = {
        file.relative_to(folder).as_posix(): file.stat().st_size for file in files
    }
    repository = Repository(name, revision, folder.name, sizes, None, None, is_reachable=False)
    # With the files that were not downloaded, so that a part is not taken for the whole.
    try:
        sizes |= {file.path: file.size for file in get_cached_repo_tree(name, revision=folder.name)}
    except errors.CachedRepoTreeNotFoundError:  # other programs fetch single files, and no list
        repository.is_listed = False
    return repository

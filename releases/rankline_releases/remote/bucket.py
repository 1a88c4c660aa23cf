"""The objects under one URL, on S3, GCS, Azure or a disk."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote, urlsplit

from obstore import exceptions
from obstore.store import LocalStore, from_url

from rankline_contract.base.files import flocked, make_private_folder, sync
from rankline_contract.errors import ConfigError, StorageError

_SCHEMES = ("s3", "gs", "az", "file")
_RETRIES: Any = {"max_retries": 3, "retry_timeout": timedelta(seconds=20)}
# A large object may take any time, as long as it keeps coming.
_TIMEOUTS = {"connect_timeout": "5s", "read_timeout": "30s", "timeout": "1day"}
_ENDPOINTS = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT", "AZURE_STORAGE_ENDPOINT")
_LOOPBACK = ("127.0.0.1", "localhost", "::1")

Version = dict[str, Any]
"""Tells one content of an object from the next."""


class ChangedError(StorageError):
    """Another writer has come between."""


class Bucket:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ConfigError("An object store's URL holds no keys. Put them in the environment.")
        is_file = parts.scheme == "file"
        if parts.scheme not in _SCHEMES or bool(parts.netloc) == is_file or not url.count("://"):
            raise ConfigError(
                f"{url} is no object store. Write s3://BUCKET/PATH, gs://BUCKET/PATH, "
                "az://CONTAINER/PATH or file:///PATH."
            )
        self.url, self._folder = url.rstrip("/"), Path(unquote(parts.path)) if is_file else None
        self._endpoint = urlsplit(next(filter(None, map(os.environ.get, _ENDPOINTS)), ""))
        with self._translated():
            self._store: Any = LocalStore() if is_file else self._connect()
        self._prefix = f"{self._folder}/".lstrip("/") if is_file else ""

    def read(self, name: str, known: Version | None = None) -> tuple[bytes | None, Version | None]:
        """No content if it is still the `known` one, and no version either if there is none."""
        options = {"if_none_match": known["e_tag"]} if known else {}
        with self._translated():
            try:
                found = self._store.get(self._prefix + name, options=options)
                version = {key: found.meta[key] for key in ("e_tag", "version")}
                return bytes(found.bytes()), version
            except exceptions.NotModifiedError:
                return None, known
            except FileNotFoundError:
                return None, None

    def replace(self, name: str, content: bytes, expected: Version | None) -> Version:
        """Only if it is as `expected`, where None means absent. Raises ChangedError."""
        mode: Any = {key: value for key, value in (expected or {}).items() if value} or "create"
        with self._translated(), flocked(self._made()) if self._folder else nullcontext():
            # A disk has no conditional write, but it has locks.
            if self._folder and expected:
                mode = "overwrite" if self.read(name)[1] == expected else "create"
            return self._put(name, content, mode=mode)

    def write(self, name: str, content: IO[bytes] | bytes) -> None:
        with self._translated():
            self._put(name, content)

    def chunks(self, name: str) -> Iterator[bytes]:
        with self._translated():
            yield from self._store.get(self._prefix + name).stream()

    def written_at(self, folder: str) -> dict[str, float]:
        """Of each object in it."""
        with self._translated():
            found = self._store.list(self._prefix + folder).collect()
        return {
            each["path"].removeprefix(self._prefix): each["last_modified"].timestamp()
            for each in found
        }

    def delete(self, name: str) -> None:
        with self._translated(), suppress(FileNotFoundError):
            self._store.delete(self._prefix + name)

    def is_public(self, name: str) -> bool:
        """Whether another machine could read this object with no key."""
        if self._folder or self._endpoint.hostname in _LOOPBACK:
            return False
        with suppress(exceptions.BaseError, FileNotFoundError):
            return bool(self._connect(skip_signature=True).head(name))
        return False

    def _connect(self, **settings: Any) -> Any:
        client: Any = _TIMEOUTS | ({"allow_http": True} if self._endpoint.scheme == "http" else {})
        return from_url(self.url, client_options=client, retry_config=_RETRIES, **settings)

    def _made(self) -> Path:
        assert self._folder is not None
        make_private_folder(self._folder)
        return self._folder

    def _put(self, name: str, content: Any, **how: Any) -> Version:
        path = self._folder and self._made() / name
        version = dict(self._store.put(self._prefix + name, content, **how))
        if path:
            sync(path)
            sync(path.parent)
        return version

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (exceptions.PreconditionError, exceptions.AlreadyExistsError):
            raise ChangedError(f"{self.url} changed meanwhile. Repeat the command.") from None
        except (exceptions.BaseError, OSError, ValueError) as error:
            # The rest is a dump of the library's own types.
            cause = " ".join(re.split(r"\n\nDebug source", str(error))[0].split())
            raise StorageError(f"Cannot use {self.url}: {cause}") from error

"""Downloads that many ranks can ask for at once, and that leave a file whole or absent."""

import hashlib
import http.client
import shutil
import sys
import tarfile
import tempfile
import time
import urllib.request
from collections.abc import Callable
from functools import partial
from pathlib import Path

from filelock import FileLock

from ddp_byz.common.files import atomic_write
from ddp_byz.errors import InputError

STALL_SECONDS = 20.0


def download(url: str, path: Path, md5: str) -> None:
    _create_once(path, partial(_fetch, url, path, md5))


def unpack(archive: Path, folder: Path, md5: str) -> None:
    """Take `folder` out of the tar archive beside it."""
    _create_once(folder, partial(_extract, archive, folder, md5))


def is_whole(path: Path, md5: str) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, partial(hashlib.md5, usedforsecurity=False))
    return digest.hexdigest() == md5


def _create_once(path: Path, create: Callable[[], None]) -> None:
    """One process creates `path`. Those that wait for it share its failure, and do not retry."""
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    failure = path.with_name(f"{path.name}.failed")
    earlier = _text(failure)
    with FileLock(path.with_name(f"{path.name}.lock")):
        if path.exists():
            return
        if (latest := _text(failure)) != earlier:
            raise InputError(latest.partition("\n")[2])
        try:
            create()
        except InputError as error:
            failure.write_text(f"{time.time_ns()}\n{error}", encoding="utf-8")
            raise


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8") if path.exists() else ""


def _fetch(url: str, path: Path, md5: str) -> None:
    print(f"Downloading {url}", file=sys.stderr)
    try:
        with (
            urllib.request.urlopen(url, timeout=STALL_SECONDS) as reply,
            atomic_write(path) as file,
        ):
            shutil.copyfileobj(reply, file)
            file.flush()
            if not is_whole(Path(file.name), md5):
                raise OSError("the file arrived cut short or changed")
    except (OSError, http.client.HTTPException) as error:
        raise InputError(
            f"Cannot download {url}: {error}. Try again, or save that file as {path}."
        ) from error


def _extract(archive: Path, folder: Path, md5: str) -> None:
    if not is_whole(archive, md5):
        raise InputError(f"{archive} is cut short or damaged. Delete it to download it again.")
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch, tarfile.open(archive) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4
        tar.extractall(scratch)
        Path(scratch, folder.name).rename(folder)

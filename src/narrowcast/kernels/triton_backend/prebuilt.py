"""Make a folder from `narrowcast build --out` serve Triton's cache, wherever it has been moved to."""

import hashlib
import json
import os
import warnings
from pathlib import Path

from narrowcast.errors import ArgumentError
from narrowcast.stores import remembered

MANIFEST = "narrowcast.json"
VARIABLE = "NARROWCAST_KERNELS"


def fingerprint() -> dict[str, str]:
    """Triton's cache keys cover its own files, so a build serves one Triton wheel only."""
    import triton

    from narrowcast.compat.triton_internals import triton_key

    return {"triton": triton.__version__, "triton_build": hashlib.sha256(triton_key().encode()).hexdigest()[:16]}


@remembered
def link_into_cache() -> None:
    """Triton lists each binary's files by absolute path: write those lists anew in its cache."""
    import triton

    from narrowcast.compat.triton_internals import FileCacheManager

    named = os.environ.get(VARIABLE)
    folder = Path(named or triton.knobs.cache.dir).expanduser().absolute()
    if not named and not (folder / MANIFEST).exists():
        return
    try:
        built_with = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError) as error:
        raise ArgumentError(f"{folder} is not the output of a finished `narrowcast build`: {error}") from error
    if built_with != fingerprint():
        warnings.warn(
            f"{folder} was built with {built_with}, but this is {fingerprint()}: compiling anew", stacklevel=2
        )
        return
    for group in folder.glob("*/__grp__*"):
        name, cache = group.name.removeprefix("__grp__"), FileCacheManager(group.parent.name)
        if name not in (cache.get_group(name) or ()):
            files = [path for path in group.parent.iterdir() if path.is_file() and path != group]
            cache.put_group(name, {path.name: str(path) for path in files})

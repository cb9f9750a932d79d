"""A folder for Numba's compiled kernels where it has none, as under `docker run --user`. It would fail at import."""

import atexit
import os
import sys
from pathlib import Path


def ensure_kernel_cache() -> None:
    """Numba tries NUMBA_CACHE_DIR, the source's folder and the user's cache folder."""
    if os.environ.get("NUMBA_CACHE_DIR") or _can_write(Path(__file__).with_name("__pycache__")):
        return
    import shutil
    import tempfile

    from platformdirs import user_cache_path

    if _can_write(user_cache_path("numba")):
        return
    # Numba unpickles what it finds there, so the folder must be this user's alone.
    root = os.environ.get("QUADMIX_CACHE") if hasattr(os, "getuid") else None
    if not (root and _is_private(folder := Path(root).expanduser().absolute() / f"kernels-{os.getuid()}")):
        folder = Path(tempfile.mkdtemp(prefix="quadmix-kernels-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    os.environ["NUMBA_CACHE_DIR"] = str(folder)
    if "numba" in sys.modules:
        sys.modules["numba"].core.config.reload_config()


def _can_write(folder: Path) -> bool:
    """Whether it can be written to, or else made."""
    nearest = next((each for each in (folder, *folder.parents) if os.path.exists(each)), folder)  # noqa: PTH110 (never raises)
    return os.access(nearest, os.W_OK) and nearest.is_dir()


def _is_private(folder: Path) -> bool:
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.lstat()
    except OSError:
        return False
    return status.st_uid == os.getuid() and not status.st_mode & 0o022 and _can_write(folder)

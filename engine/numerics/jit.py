"""How kernels are compiled and where they are kept."""

import hashlib
import threading
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import platformdirs

Function = TypeVar("Function", bound=Callable[..., Any])


def _cache_folder() -> str:
    # Numba notices a change only in a kernel's own file, not in the files that it draws on.
    # A folder named after all of them can never hold a stale kernel.
    engine = Path(__file__).parents[1]
    paths = sorted([*engine.glob("numerics/*.py"), *engine.glob("methods/**/*.py")])
    sources = b"".join(path.read_bytes() for path in paths)
    root = numba.config.CACHE_DIR or platformdirs.user_cache_path("consensus-studio") / "kernels"
    return str(Path(root) / hashlib.sha256(sources).hexdigest()[:16])


_CACHE_FOLDER = _cache_folder()
_compiling = threading.Lock()


def compile_kernel(function: Callable[..., Any], signature: Any) -> Callable[..., Any]:
    """Compile `function`, or load it from the cache, to run without the GIL.

    Each `__qualname__` has cache files of its own. Use one signature for it: processes that add
    different ones to the same files at the same time can mix them up.
    """
    with _compiling:
        # Numba reads this setting when it decorates, and has no argument for it.
        configured, numba.config.CACHE_DIR = numba.config.CACHE_DIR, _CACHE_FOLDER
        jit = partial(numba.njit, signature, nogil=True, error_model="numpy", no_cfunc_wrapper=True)
        try:
            kernel: Callable[..., Any] = jit(cache=True)(function)
        except OSError:  # the cache's disk is full
            kernel = jit()(function)
        finally:
            numba.config.CACHE_DIR = configured
    return kernel


def lazy_kernel(*signature: Any) -> Callable[[Function], Function]:
    """Decorate a function to be compiled, for arguments of these types, at its first call."""

    def decorate(function: Function) -> Function:
        compiled = cache(partial(compile_kernel, function, signature))

        def call(*arguments: Any) -> Any:
            return compiled()(*arguments)

        return cast(Function, call)

    return decorate

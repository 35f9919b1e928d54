"""Process-wide settings that suit a command, and that a library must not impose."""

import atexit
import contextlib
import ctypes
import dataclasses
import gc
import ipaddress
import logging
import os
import platform
import re
import socket
import sys
import warnings
from pathlib import Path
from typing import Any

import platformdirs

from metafun_jax.config.options import Options, option
from metafun_jax.errors import MetaFunError

_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '([\w.-]+)'")
_show_other_warning = warnings.showwarning


def prepare() -> None:
    """Keeps compiled programs between commands. JAX reads these when it is imported."""
    cache = _own_cache()
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        try:
            cache.mkdir(mode=0o700, parents=True, exist_ok=True)
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(cache)
        except OSError:
            pass  # A job with no writable home only compiles again.
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    # Orbax and gcsfs log a traceback for each failure that they also raise, and asyncio one for
    # each of the reads or writes that failed beside it.
    for name in ("absl", "asyncio", "gcsfs"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", "coroutine .*_background_load")  # After a failed read.
    warnings.showwarning = _show_warning
    sys.unraisablehook = _ignore_late_writes
    keep_freed_memory()
    # Imports and tracing make many objects that live to the end. Scanning them costs a second.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def share_devices(command: str) -> None:
    """Lets a command run beside a trainer. JAX reads these when it is imported."""
    if command != "train":  # JAX would take 75% of a GPU's memory at once.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if command in ("eval", "predict", "export"):
        # A TPU admits one process. If this is empty, JAX takes the CPU if the TPU is busy.
        os.environ.setdefault("JAX_PLATFORMS", "")


def _own_cache() -> Path:
    """Whoever can write to this cache can run code, so it is private to the user."""
    return platformdirs.user_cache_path("metafun-jax") / "compiled"


def _show_warning(message: Warning | str, *rest: Any, **options: Any) -> None:
    """JAX never replaces a damaged entry of its cache. Once it is deleted, JAX writes it anew."""
    if unreadable := _UNREADABLE.match(str(message)):
        # The warning names the function but not the entry, so all of that function's go.
        cache = Path(sys.modules["jax"].config.jax_compilation_cache_dir)
        with contextlib.suppress(OSError):
            for entry in cache.glob(f"{unreadable[1]}-*-cache"):
                entry.unlink(missing_ok=True)
            return
    _show_other_warning(message, *rest, **options)


def _ignore_late_writes(report: "sys.UnraisableHookArgs") -> None:
    """After a failed save, TensorStore's other writes report to an event loop that has closed."""
    if str(report.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(report)


def keep_freed_memory() -> None:
    """Stops glibc from returning XLA's scratch space to the kernel after each step.

    Faulting it in again takes a third of a Conv-4 step on CPU.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8  # As in malloc.h.
        for parameter, value in ((trim_threshold, 2**30), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(parameter, value)


@dataclasses.dataclass(frozen=True)
class Cluster(Options):
    """Several hosts."""

    distributed: bool = option(False, "Join a TPU, Slurm or MPI job, which JAX detects.")
    coordinator: str = option("", "Or join by hand: HOST:PORT of process 0.")
    num_processes: int = option(1, "Processes in the job, with --coordinator.", at_least=1)
    process_id: int = option(0, "This process's number, with --coordinator.", at_least=0)

    def join(self) -> None:
        if self.process_id >= self.num_processes or (
            self.num_processes > 1 and not self.coordinator
        ):
            raise MetaFunError("--num_processes needs --coordinator, and a --process_id below it")
        import jax

        # This service of JAX would take over SIGTERM, which training needs in order to save.
        jax.config.update("jax_enable_preemption_service", False)
        several = self.distributed or self.num_processes > 1
        if several and jax.config.values["jax_compilation_cache_dir"] == str(_own_cache()):
            # Only process 0 writes the cache, so it would run ahead while the others compile.
            jax.config.update("jax_enable_compilation_cache", False)
        if self.coordinator:
            jax.distributed.initialize(
                self.coordinator,
                self.num_processes,
                self.process_id,
                cluster_detection_method="deactivate",
                coordinator_bind_address=self._bind_address(),
            )
        elif self.distributed:
            jax.distributed.initialize()

    def _bind_address(self) -> str:
        """Where process 0 listens: at --coordinator alone, if the other hosts can reach that."""
        host, _, port = self.coordinator.rpartition(":")
        if self.process_id or host == "localhost" or re.fullmatch(r"[\d.]+|\[.*\]", host):
            return self.coordinator
        try:
            addresses = [found[4][0] for found in socket.getaddrinfo(host, None)]
        except socket.gaierror:
            raise MetaFunError(f"--coordinator={self.coordinator} is no known HOST:PORT") from None
        # Debian, for one, gives a machine's own name a loopback address.
        is_loopback = any(ipaddress.ip_address(address).is_loopback for address in addresses)
        return f"[::]:{port}" if is_loopback else self.coordinator

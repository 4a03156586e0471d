"""Watches an NVIDIA GPU's memory while a command runs."""

import ctypes
import subprocess
import tempfile
import threading
import time

from tools.lib.commands import Failure

MIB = 1 << 20
POLL_SECONDS = 0.01
SECONDS_PER_COMMAND = 300


class MemoryMonitor:
    """The memory in use on one GPU, as NVML reports it."""

    def __init__(self, index: int) -> None:
        self.nvml, self.handle = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()
        if self.nvml.nvmlInit_v2() or self.nvml.nvmlDeviceGetHandleByIndex_v2(
            index, ctypes.byref(self.handle)
        ):
            raise OSError(f"NVML has no GPU {index}")

    def used_mib(self) -> float:
        total_free_used = (ctypes.c_ulonglong * 3)()
        if status := self.nvml.nvmlDeviceGetMemoryInfo(self.handle, total_free_used):
            raise Failure(f"NVML cannot read the memory in use: error {status}")
        return float(total_free_used[2] / MIB)

    def watch(self, command: list[str], first_line_only: bool) -> tuple[list[str], float]:
        """A command's lines, and the most memory that it took, perhaps only until the first of them."""
        idle = peak = self.used_mib()
        lines: list[str] = []
        with (
            tempfile.TemporaryFile("w+") as log,
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process,
        ):
            reader = threading.Thread(target=lambda: lines.extend(process.stdout or []))
            reader.start()
            deadline = time.monotonic() + SECONDS_PER_COMMAND
            while reader.is_alive():
                if time.monotonic() > deadline:
                    process.kill()
                if not (first_line_only and lines):
                    peak = max(peak, self.used_mib())
                reader.join(POLL_SECONDS)
            if process.wait():
                log.seek(0)
                raise Failure(f"{command[1]} exited with {process.returncode}: {log.read()[-400:].strip()}")
        return lines, peak - idle

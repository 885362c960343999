"""A Jupyter kernel that is forked from a process with the slow imports already done."""

import gc
import os
from multiprocessing import get_context
from multiprocessing.process import BaseProcess
from typing import Any

from ipykernel.kernelapp import IPKernelApp
from jupyter_client.manager import AsyncKernelManager

FORKS = get_context("forkserver")
SLOW = ["datasets", "matplotlib.pyplot", "scipy.stats", "transformers.trainer"]
FORKS.set_forkserver_preload(["__main__", *SLOW])  # a child imports `__main__` anew, unless it is here


def serve(arguments: list[str], folder: str) -> None:
    gc.freeze()  # or each collection walks through all that the imports made
    os.chdir(folder)
    IPKernelApp.launch_instance(arguments, parent_handle=os.getppid())


class Handle:
    """As much of `subprocess.Popen` as Jupyter uses."""

    stdin = stdout = stderr = None

    def __init__(self, process: BaseProcess):
        self.poll, self.wait, self.kill = lambda: process.exitcode, process.join, process.kill
        self.terminate, self.send_signal = process.terminate, lambda number: os.kill(process.pid, number)


class ForkedKernel(AsyncKernelManager):
    async def _async_launch_kernel(self, command: list[str], **options: Any) -> None:
        process = FORKS.Process(target=serve, args=(command[command.index("-f") :], options["cwd"]))
        process.start()
        self.provisioner.process = Handle(process)

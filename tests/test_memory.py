import platform
import subprocess
import sys

import pytest

SCRIPT = """
import os
from pprlib.core.memory import MB, keeping_memory

def held_after_freeing():
    b"x" * (200 * MB)
    return held()

def held():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE") // MB

start = held()
with keeping_memory(False):
    unwanted = held_after_freeing()
try:
    with keeping_memory():
        inside = held_after_freeing()
        raise KeyboardInterrupt
except KeyboardInterrupt:
    print(*(one - start for one in (unwanted, inside, held(), held_after_freeing())))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left alone")
def test_freed_memory_is_kept_inside_the_block_and_nowhere_else():
    found = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, check=True).stdout
    unwanted, inside, after, later = map(int, found.split())
    assert inside > 190 and max(unwanted, after, later) < 10

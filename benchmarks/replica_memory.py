"""The peak memory of pushing 10 GiB. It needs three times that much free disk."""

import os
import subprocess
import sys

import cowfs
from benchmarks.harness import Bench
from benchmarks.replicas import destinations, key_file

_FILE_MIB = 16
# VmHWM starts anew at exec; the peak that wait4 reports would include this process's.
_PUSH = """
import sys, cowfs
cowfs.Workspace.open(sys.argv[1], store=sys.argv[2]).replicas.push()
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


def run(bench: Bench) -> None:
    tree, files = bench.folder("tree"), bench.scaled((10 << 10) // _FILE_MIB)
    tree.mkdir()
    for number in range(files):
        (tree / f"{number}.bin").write_bytes(os.urandom(_FILE_MIB << 20))
    ws = cowfs.Workspace.init(tree, store=bench.folder("store"))
    ws.replicas.add("backup", destinations(bench)[0], key_file=key_file(bench))
    peak = int(subprocess.check_output([sys.executable, "-P", "-c", _PUSH, tree, ws.store])) << 10
    bench.record(
        f"peak memory pushing {files * _FILE_MIB / 1024:.3g} GiB", peak, 400e6, "limit", 1, "B"
    )

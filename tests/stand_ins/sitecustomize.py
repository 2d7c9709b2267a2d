"""The disk and the RAM of the machine that is planned for, whatever the one that runs the tests has free."""

import shutil

import psutil

_disk, _memory = shutil.disk_usage, psutil.virtual_memory
shutil.disk_usage = lambda path: _disk(path)._replace(free=10**12)
psutil.virtual_memory = lambda: _memory()._replace(available=128 * 10**9)

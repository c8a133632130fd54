"""`as_user.py UID COMMAND...` runs gpuplug as that user.

Python and the checkout may lie below a folder that is closed to that user, such as /root. So this opens the folders of
their modules while it is root, and imports through those descriptors. The user gains no other access.
"""

import os
import runpy
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[3]


def opened(folders):
    return [f"/proc/self/fd/{os.open(folder, os.O_PATH)}" for folder in folders if os.path.isdir(folder)]


sys.path = opened([CHECKOUT, *sys.path])
for package in [module for module in sys.modules.values() if hasattr(module, "__path__")]:
    package.__path__ = opened(package.__path__)

uid = int(sys.argv.pop(1))
os.setgroups([])
os.setgid(uid)
os.setuid(uid)
runpy.run_module("deviceplugin", run_name="__main__")

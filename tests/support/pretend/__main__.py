import os
import sys

from tests.support.pretend import build

if reason := build.obstacle():
    sys.exit(reason)
os.execve(sys.executable, [sys.executable, *sys.argv[1:]], build.environment(build.build()))

"""What the tests expect of the installed Ultralytics. The product itself reads no version number for that."""

from packaging.version import Version
from ultralytics import __version__

IS_LEGACY = Version(__version__) < Version("8.4.255")
RUNS_STREAMS_IN_TURN = Version(__version__) >= Version("8.4.277")

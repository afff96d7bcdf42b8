"""What the scripts that build and publish Hub variants share."""

import sys
from pathlib import Path

ROOT = Path(__file__).absolute().parents[2]

# A release is made of this checkout, whichever normkern is installed.
sys.path.insert(0, str(ROOT / "torch-ext"))

"""Names this version of the package by its sources."""

import hashlib
from pathlib import Path

_PACKAGE = Path(__file__).parent.parent
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(_PACKAGE.rglob("*.py"))))
NAMESPACE = f"_normkern_jit_{_DIGEST.hexdigest()[:10]}"

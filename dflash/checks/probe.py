"""What torch finds on this machine. A broken torch can crash its process, so this has its own."""

import json
import subprocess
import sys
from dataclasses import dataclass, field

from dflash.errors import UserError

SCRIPT = """
import json, sys, torch
count = min(int(sys.argv[1]), torch.cuda.device_count() if torch.cuda.is_available() else 0)
capability = torch.cuda.get_device_capability() if count else (0, 0)
print(json.dumps([str(torch.__version__), torch.version.cuda or "", count, capability]))
"""


@dataclass(frozen=True)
class Torch:
    version: str
    cuda: str = ""  # the version that it was built with
    gpus: int = 0
    capability: list[int] = field(default_factory=list)


def probe_torch(gpus: int) -> Torch:
    command = [sys.executable, "-c", SCRIPT, str(gpus)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        lines = result.stderr.strip().splitlines() or [f"it crashed with {result.returncode}"]
        raise UserError(
            f"torch does not import ({lines[-1]}). If nothing else is listed here, start from a "
            "new environment: in a clone, run `rm -r .venv && make install`."
        )
    return Torch(*json.loads(result.stdout.splitlines()[-1]))

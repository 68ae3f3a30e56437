"""Builds kernels that use Hopper's own instructions, or more than 48 KiB of local memory.

NVIDIA's driver compiles OpenCL C for `sm_90`, which has neither, and no flag changes that. But its binaries are PTX
text. So such a kernel writes those lines as comments, and its binary is edited and built again for `sm_90a`.
"""

import re

from texelc.runtime.common.errors import DeviceError
from texelc.runtime.format.plan import DEFERRED, Kernel


def is_wanted(kernel: Kernel) -> bool:
    return DEFERRED in kernel.source


def completed(binary: bytes, kernel: Kernel) -> bytes:
    """Returns the binary with the deferred lines in force, and with the kernel's limit on registers."""
    text, targets = re.subn(rb"^(\.target\s+sm_90)\b", rb"\1a", binary, flags=re.MULTILINE)
    if targets != 1 or DEFERRED.encode() not in text:
        raise DeviceError(
            f'the kernel "{kernel.name}" needs the feature "ptx_wgmma", but this driver\'s binaries are not PTX for '
            "sm_90: compile for a profile without that feature"
        )
    # The driver ignores the flag if the kernel requires a size of work-group.
    if (limit := re.search(r"-cl-nv-maxrregcount=(\d+)", kernel.options)) and b".maxnreg" not in text:
        text = re.sub(rb"(\.entry\b[^{]*)\{", rb"\1.maxnreg " + limit[1].encode() + rb"\n{", text)
    return text.replace(DEFERRED.encode(), b"")

"""texelc as an execution provider of onnxruntime.

texelc.provider.register()
onnxruntime.InferenceSession("model.onnx", providers=["TexelcExecutionProvider", "CPUExecutionProvider"])
"""

import threading

from texelc.interfaces.options import PROVIDER
from texelc.interfaces.provider import library
from texelc.runtime.common.errors import UnsupportedError

__all__ = ["get_ep_name", "get_ep_names", "get_library_path", "register"]

_lock = threading.RLock()


def register() -> None:
    """Makes the provider known to onnxruntime. A second call does nothing. OpenCL starts with the first session."""
    with _lock:
        path = get_library_path()
        import onnxruntime

        if all(device.ep_name != PROVIDER for device in onnxruntime.get_ep_devices()):
            onnxruntime.register_execution_provider_library(PROVIDER, path)


def get_library_path() -> str:
    """Returns a path for `onnxruntime.register_execution_provider_library`. It is valid in this process only."""
    library.check_system()
    try:
        with _lock:
            from texelc.interfaces.provider import plugin

            return plugin.library_path()
    except ModuleNotFoundError as error:
        raise UnsupportedError(
            f'the execution provider needs the module "{error.name}": install onnxruntime, and texelc with its '
            "dependencies. texelc.InferenceSession runs without onnxruntime"
        ) from None


def get_ep_name() -> str:
    """Returns the name to list in a session's `providers`."""
    return PROVIDER


def get_ep_names() -> list[str]:
    """Returns the names of all providers in the library, of which there is one."""
    return [PROVIDER]

"""Whether this process holds memory on a GPU."""

from __future__ import annotations

import os
import sys

from _dtrain import harmless


def has_context() -> bool:
    """Merely counting the devices, as many imports do, starts the driver but makes no context."""
    with harmless:
        if sys.modules["torch.cuda"].is_initialized():
            return True
    with harmless:
        if not os.path.exists("/dev/nvidiactl"):
            return False
        import ctypes

        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        count, flags, is_active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
        driver.cuDeviceGetCount(ctypes.byref(count))
        for device in range(count.value):
            driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(is_active))
            if is_active.value:
                return True
    return False

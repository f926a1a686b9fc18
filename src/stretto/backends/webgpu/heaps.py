"""Free memory of Vulkan devices. WebGPU does not tell, so the loader is asked directly."""

import ctypes
import struct
import sys
from contextlib import suppress

_LOADER = "vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1"
_VERSION_1_1, _DEVICE_LOCAL = 1 << 22 | 1 << 12, 1
# The values of `sType`.
_APPLICATION, _INSTANCE, _MEMORY_PROPERTIES, _MEMORY_BUDGET = 0, 1, 1000059006, 1000237000
_HEAP_COUNT_AT = 16 + 4 + 32 * 8  # behind the header and 32 memory types


def _record(layout: str, *values: int) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(struct.pack(layout, *values), 4096)


def _free(vulkan: ctypes.CDLL, device: ctypes.c_void_p) -> int:
    budget = _record("IP", _MEMORY_BUDGET, 0)
    memory = _record("IP", _MEMORY_PROPERTIES, ctypes.addressof(budget))
    vulkan.vkGetPhysicalDeviceMemoryProperties2(device, memory)
    (count,) = struct.unpack_from("I", memory, _HEAP_COUNT_AT)
    heaps = [struct.unpack_from("QI", memory, _HEAP_COUNT_AT + 4 + 16 * n) for n in range(count)]
    budgets = struct.unpack_from("16Q", budget, 16)  # zeros, where the driver keeps none
    pairs = zip(heaps, budgets, strict=False)
    return int(
        max((free or size for (size, flags), free in pairs if flags & _DEVICE_LOCAL), default=0)
    )


def free_memory() -> dict[tuple[int, int], list[int]]:
    """Bytes of each device with a (vendor id, device id), in the loader's order."""
    found: dict[tuple[int, int], list[int]] = {}
    with suppress(OSError, AttributeError):
        vulkan, instance = ctypes.CDLL(_LOADER), ctypes.c_void_p()
        application = _record("IPPIPII", _APPLICATION, 0, 0, 0, 0, 0, _VERSION_1_1)
        wish = _record("IPIP", _INSTANCE, 0, 0, ctypes.addressof(application))
        if vulkan.vkCreateInstance(wish, None, ctypes.byref(instance)):
            return found
        count, devices = ctypes.c_uint32(64), (ctypes.c_void_p * 64)()
        if vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), devices) >= 0:
            for device in map(ctypes.c_void_p, devices[: count.value]):
                vulkan.vkGetPhysicalDeviceProperties(device, properties := _record(""))
                version, _, vendor, model = struct.unpack_from("4I", properties)
                if version >= _VERSION_1_1:
                    found.setdefault((vendor, model), []).append(_free(vulkan, device))
        vulkan.vkDestroyInstance(instance, None)
    return found

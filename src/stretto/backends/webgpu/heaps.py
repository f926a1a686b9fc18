"""The free memory of Vulkan devices. WebGPU does not report it, so Vulkan's loader is asked."""

import ctypes
import struct
import sys
from contextlib import suppress

_LOADER = "vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1"
_VERSION_1_1 = 1 << 22 | 1 << 12
_HEAP_IS_DEVICE_LOCAL = 1
_MAX_DEVICES = 64

# The values of `sType`, with which each of Vulkan's structures begins.
_APPLICATION_INFO = 0
_INSTANCE_CREATE_INFO = 1
_MEMORY_PROPERTIES_2 = 1000059006
_MEMORY_BUDGET_PROPERTIES = 1000237000

# Offsets and sizes, in bytes.
_STRUCTURE_BYTES = 4096  # more than any structure that is used here
_HEADER_BYTES = 16  # `sType` and `pNext`
_HEAP_COUNT_OFFSET = _HEADER_BYTES + 4 + 32 * 8  # behind a count and 32 memory types
_HEAPS_OFFSET = _HEAP_COUNT_OFFSET + 4
_HEAP_BYTES = 16


def _structure(layout: str = "", *fields: int) -> ctypes.Array[ctypes.c_char]:
    """A structure that begins with these fields and is otherwise zero."""
    return ctypes.create_string_buffer(struct.pack(layout, *fields), _STRUCTURE_BYTES)


def _free_bytes(vulkan: ctypes.CDLL, device: ctypes.c_void_p) -> int:
    """The budget of the device's largest local heap, or its size if the driver keeps no budget."""
    budget = _structure("IP", _MEMORY_BUDGET_PROPERTIES, 0)
    properties = _structure("IP", _MEMORY_PROPERTIES_2, ctypes.addressof(budget))
    vulkan.vkGetPhysicalDeviceMemoryProperties2(device, properties)
    (heap_count,) = struct.unpack_from("I", properties, _HEAP_COUNT_OFFSET)
    budgets = struct.unpack_from("16Q", budget, _HEADER_BYTES)
    largest = 0
    for heap, heap_budget in enumerate(budgets[:heap_count]):
        size, flags = struct.unpack_from("QI", properties, _HEAPS_OFFSET + heap * _HEAP_BYTES)
        if flags & _HEAP_IS_DEVICE_LOCAL:
            largest = max(largest, heap_budget or size)
    return largest


def _physical_devices(vulkan: ctypes.CDLL, instance: ctypes.c_void_p) -> list[ctypes.c_void_p]:
    count = ctypes.c_uint32(_MAX_DEVICES)
    devices = (ctypes.c_void_p * _MAX_DEVICES)()
    if vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), devices) < 0:
        return []
    return [ctypes.c_void_p(device) for device in devices[: count.value]]


def free_memory() -> dict[tuple[int, int], list[int]]:
    """For each (vendor id, device id), the free bytes of each such GPU, in the loader's order.

    It is empty if there is no loader for Vulkan 1.1.
    """
    found: dict[tuple[int, int], list[int]] = {}
    with suppress(OSError, AttributeError):
        vulkan = ctypes.CDLL(_LOADER)
        application = _structure("IPPIPII", _APPLICATION_INFO, 0, 0, 0, 0, 0, _VERSION_1_1)
        create_info = _structure("IPIP", _INSTANCE_CREATE_INFO, 0, 0, ctypes.addressof(application))
        instance = ctypes.c_void_p()
        if vulkan.vkCreateInstance(create_info, None, ctypes.byref(instance)) != 0:
            return found
        for device in _physical_devices(vulkan, instance):
            properties = _structure()
            vulkan.vkGetPhysicalDeviceProperties(device, properties)
            api_version, _, vendor_id, device_id = struct.unpack_from("4I", properties)
            if api_version >= _VERSION_1_1:
                found.setdefault((vendor_id, device_id), []).append(_free_bytes(vulkan, device))
        vulkan.vkDestroyInstance(instance, None)
    return found

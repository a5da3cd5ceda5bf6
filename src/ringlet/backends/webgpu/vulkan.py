"""Asks the Vulkan loader how much of a card's memory is free, by `VK_EXT_memory_budget`."""

import ctypes
import sys
from ctypes import Structure, byref, c_char, c_uint32, c_uint64, c_void_p

LOADER = "vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1"
VERSION_1_1, DEVICE_LOCAL, MAX_HEAPS = 1 << 22 | 1 << 12, 1, 16
APPLICATION_INFO, INSTANCE_INFO, MEMORY_PROPERTIES, MEMORY_BUDGET = 0, 1, 1000059006, 1000237000


class Chained(Structure):
    """The start of every structure that can be extended. A subclass's fields follow it."""

    _fields_ = [("type", c_uint32), ("next", c_void_p)]


class ApplicationInfo(Chained):
    _fields_ = [("names_and_versions", c_uint32 * 7), ("api_version", c_uint32)]


class InstanceInfo(Chained):
    _fields_ = [("flags", c_uint32), ("application", c_void_p), ("layers_and_extensions", c_uint64 * 4)]


class Properties(Structure):
    _fields_ = [("ids", c_uint32 * 5), ("name", c_char * 256), ("rest", c_uint64 * 128)]


class Heap(Structure):
    _fields_ = [("size", c_uint64), ("flags", c_uint32)]


class MemoryProperties(Chained):
    _fields_ = [("memory_types", c_uint32 * 65), ("heap_count", c_uint32), ("heaps", Heap * MAX_HEAPS)]


class MemoryBudget(Chained):
    _fields_ = [("budget", c_uint64 * MAX_HEAPS), ("usage", c_uint64 * MAX_HEAPS)]


def free_device_memory(name: str) -> int | None:
    """Return what this process may still take of the named card's largest heap, or None without Vulkan."""
    try:
        vulkan = ctypes.CDLL(LOADER)
    except OSError:
        return None
    application, instance = ApplicationInfo(APPLICATION_INFO, api_version=VERSION_1_1), c_void_p()
    info = InstanceInfo(INSTANCE_INFO, application=ctypes.addressof(application))
    if vulkan.vkCreateInstance(byref(info), None, byref(instance)):
        return None
    try:
        cards, count = (c_void_p * 64)(), c_uint32(64)
        vulkan.vkEnumeratePhysicalDevices(instance, byref(count), cards)
        for card in map(c_void_p, cards[: count.value]):
            vulkan.vkGetPhysicalDeviceProperties(card, byref(properties := Properties()))
            if properties.name.decode() == name:
                return _free_in_largest_heap(vulkan, card)
        return None
    finally:
        vulkan.vkDestroyInstance(instance, None)


def _free_in_largest_heap(vulkan: ctypes.CDLL, card: c_void_p) -> int:
    budget = MemoryBudget(MEMORY_BUDGET)
    memory = MemoryProperties(MEMORY_PROPERTIES, ctypes.addressof(budget))
    vulkan.vkGetPhysicalDeviceMemoryProperties2(card, byref(memory))
    heaps = enumerate(memory.heaps[: memory.heap_count])
    size, i = max((heap.size, i) for i, heap in heaps if heap.flags & DEVICE_LOCAL)
    allowed = budget.budget[i] or size  # A driver without the extension leaves the budget at 0.
    return int(max(allowed - budget.usage[i], 1))

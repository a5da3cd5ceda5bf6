"""The contract between the engine and a back end. It imports no tensor library."""

from ringlet.backends.base.backend import Backend, DeviceInfo, Fill
from ringlet.backends.base.batch import Batch, Bucket, ScheduledSeq, pending_token
from ringlet.backends.base.buffers import Buffer, BufferOps
from ringlet.backends.base.program import Bindings, HostLaunch, Launch, Program, name_of
from ringlet.backends.base.sampling import SamplingMetadata, SamplingTable

__all__ = [
    "Backend",
    "Batch",
    "Bindings",
    "Bucket",
    "Buffer",
    "BufferOps",
    "DeviceInfo",
    "Fill",
    "HostLaunch",
    "Launch",
    "Program",
    "SamplingMetadata",
    "SamplingTable",
    "ScheduledSeq",
    "name_of",
    "pending_token",
]

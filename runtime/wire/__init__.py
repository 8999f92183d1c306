"""How the server's processes start and talk.

`messages` is what the front and the core say to each other, `framing` is how any message crosses a socket, and
`process` starts a child that lives as long as its socket. Callers write `wire.Submit` or `wire.frame`.
"""

from radix.contract.memory import Memory
from runtime.wire.framing import Channel, Unframer, frame
from runtime.wire.messages import (
    Abort,
    Check,
    CheckpointStats,
    Command,
    Events,
    Flush,
    GetFlushState,
    GetHoldings,
    GetMemory,
    GetStats,
    GetTree,
    Ping,
    Pong,
    Probe,
    QueuePrewarm,
    Ready,
    Release,
    Reply,
    SetQuotas,
    Start,
    Stats,
    Submit,
    TierStats,
)

__all__ = [
    "Abort",
    "Channel",
    "Check",
    "CheckpointStats",
    "Command",
    "Events",
    "Flush",
    "GetFlushState",
    "GetHoldings",
    "GetMemory",
    "GetStats",
    "GetTree",
    "Memory",
    "Ping",
    "Pong",
    "Probe",
    "QueuePrewarm",
    "Ready",
    "Release",
    "Reply",
    "SetQuotas",
    "Start",
    "Stats",
    "Submit",
    "TierStats",
    "Unframer",
    "frame",
]

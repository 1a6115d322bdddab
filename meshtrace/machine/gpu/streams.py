"""``torch.cuda``'s streams and events, on top of torch's own classes for any device."""

from typing import Any, Self

import torch


class Event(torch.Event):
    __module__ = "torch.cuda.streams"
    _is_timed: bool

    def __new__(
        cls,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> Self:
        event = super().__new__(cls, device="cuda", enable_timing=enable_timing)
        event._is_timed = enable_timing
        return event

    def elapsed_time(self, end_event: Any) -> float:
        """Return one millisecond, which is safe to divide by. torch's own refuses a subclass."""
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if not (self.event_id and end_event.event_id):
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return 1.0

    @property
    def cuda_event(self) -> int:
        return self.event_id


class Stream(torch.Stream):
    __module__ = "torch.cuda.streams"
    priority = 0

    def __new__(cls, device: Any = None, priority: int = 0, **ids: Any) -> Self:
        if ids:
            return super().__new__(cls, **ids)
        with torch.cuda.device(device):
            stream = super().__new__(cls, device=torch.device("cuda", torch.cuda.current_device()))
        stream.priority = priority
        return stream

    @property
    def cuda_stream(self) -> int:
        return self.stream_id

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event


class ExternalStream(Stream):
    __module__ = "torch.cuda.streams"

    def __new__(cls, stream_ptr: int, device: Any = None) -> Self:
        like = torch.cuda.current_stream(device)
        where = {"device_index": like.device_index, "device_type": like.device_type}
        return super().__new__(cls, stream_id=stream_ptr, **where)

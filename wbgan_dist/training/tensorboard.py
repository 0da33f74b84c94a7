"""Writes TensorBoard event files synchronously: a full disk would kill TensorBoard's own writer thread."""

import io
import socket
import time
from pathlib import Path

from PIL.Image import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from wbgan_dist.checkpoint.records import append_bytes


class EventFile:
    def __init__(self, run: Path, step: int) -> None:
        # TensorBoard reads a directory's files in name order.
        self.relative_path = f"tensorboard/events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
        (run / self.relative_path).parent.mkdir(exist_ok=True)
        # SessionLog.START hides events from its step on, which a killed job logged after its checkpoint.
        restart = Event(step=step + 1 if step else 0, session_log=SessionLog(status=SessionLog.START))
        self._append_events(run, Event(file_version="brain.Event:2"), restart)

    def log(self, run: Path, values: dict[str, float], step: int) -> None:
        scalars = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self._append_events(run, Event(step=step, summary=Summary(value=scalars)))

    def log_image(self, run: Path, tag: str, image: Image, step: int) -> None:
        image.save(png := io.BytesIO(), "PNG", compress_level=1)
        encoded = Summary.Image(height=image.height, width=image.width, encoded_image_string=png.getvalue())
        self._append_events(
            run, Event(step=step, summary=Summary(value=[Summary.Value(tag=tag, image=encoded)]))
        )

    def _append_events(self, run: Path, *events: Event) -> None:
        records = io.BytesIO()
        for event in events:
            event.wall_time = time.time()
            RecordWriter(records).write(event.SerializeToString())
        append_bytes(run / self.relative_path, records.getvalue())

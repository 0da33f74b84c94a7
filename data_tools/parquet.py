"""Read images and labels from a parquet file in Hugging Face's format."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from wbgan_dist.system.errors import UserError, suggest_name


class ParquetReader:
    def __init__(self, path: Path, label_column: str | None) -> None:
        self.path = path
        with self._translate_errors():
            self._file = pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        schema = self._file.schema_arrow
        columns = [field.name for field in schema if _is_file_type(field.type)]
        if len(columns) > 1 and "image" not in columns:
            raise UserError(f"{path} has several binary columns: {', '.join(columns)}. Name one `image`.")
        self.image_column = "image" if "image" in columns else next(iter(columns), None)
        if self.image_column and label_column and label_column not in schema.names:
            hint = suggest_name(label_column, schema.names)
            raise UserError(f"{path} has no column {label_column!r}. {hint}")
        info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
        self.classes: list[str] = info.get("features", {}).get(label_column or "label", {}).get("names", [])
        self.label_column = label_column or ("label" if self.classes and "label" in schema.names else None)
        self.row_count = self._file.metadata.num_rows
        self.unread_columns = set(schema.names) - {self.image_column, self.label_column}

    def read_rows(self) -> Iterator[tuple[bytes, str, str | None]]:
        """Yield each row's encoded image, file name and label."""
        if self.image_column is None:
            raise UserError(f"{self.path} has no image column, of type bytes or {{bytes, path}}.")
        columns = [column for column in (self.image_column, self.label_column) if column]
        with self._translate_errors():
            for batch in self._file.iter_batches(64, columns=columns, use_threads=False):
                for row in batch.to_pylist():
                    image, label = row[self.image_column], row.get(self.label_column)
                    file = image if isinstance(image, dict) else {"bytes": image}
                    yield file["bytes"] or b"", file.get("path") or "", self._get_class_name(label)

    def _get_class_name(self, label: object) -> str | None:
        if self.classes and isinstance(label, int):  # Hugging Face writes -1 for a withheld label
            return self.classes[label] if 0 <= label < len(self.classes) else None
        return None if label in (None, "") else str(label)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            raise UserError(f"{self.path} is not a valid parquet file: {error} Download it again.") from None


def _is_file_type(data_type: pa.DataType) -> bool:
    if pa.types.is_struct(data_type):
        return data_type.get_field_index("bytes") >= 0
    return pa.types.is_binary(data_type) or pa.types.is_large_binary(data_type)

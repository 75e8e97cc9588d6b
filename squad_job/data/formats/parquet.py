"""Parses Parquet."""

from collections.abc import Iterator

from squad_job.data.formats.base import Format, require_size
from squad_job.data.rows.columns import parse_rows
from squad_job.data.rows.records import Columns, Malformed, Parsed, Row
from squad_job.runtime.plugins import import_extra


def parse_parquet(content: bytes, columns: Columns, with_answers: bool) -> Parsed:
    arrow = import_extra("pyarrow", "parquet", "Reading a Parquet file")
    parquet = import_extra("pyarrow.parquet", "parquet", "Reading a Parquet file")
    damaged = "its Parquet data is damaged ({}). If it was cut short, copy it again."
    try:
        file = parquet.ParquetFile(arrow.BufferReader(content))
    except (arrow.ArrowException, OSError) as error:
        raise Malformed(damaged.format(error)) from None
    require_size(sum(file.metadata.row_group(n).total_byte_size for n in range(file.num_row_groups)))

    def rows() -> Iterator[Row]:
        size = number = 0
        try:
            for batch in file.iter_batches(batch_size=256):
                size += batch.nbytes  # A repeated value is stored once, so the header can understate.
                require_size(size)
                for cells in batch.to_pylist():
                    yield f"row {(number := number + 1)}", cells
        except (arrow.ArrowException, OSError) as error:
            raise Malformed(damaged.format(error)) from None

    return parse_rows("parquet", file.schema_arrow.names, rows(), columns, with_answers)


FORMAT = Format(parse_parquet, first_bytes=(b"PAR1",))

"""The limits on input files, which docs/data.md lists. The size of a record is a setting, `max_record_size`."""

MAX_COLUMNS = 100_000  # of a CSV, Parquet or Arrow file
MAX_CSV_HEADER_SIZE = 2**24  # characters
MAX_BLANK_LINES = 1_000_000  # in a row, between two records

ZSTD_MAX_WINDOW_LOG = 31  # 2 GiB, which is also the most that zstd can write
# A compressed file may unpack to this allowance, plus this many bytes for each of its own. Text gives 3 to 10.
DECOMPRESSION_ALLOWANCE = 2**30
MAX_COMPRESSION_RATIO = 1000

MAX_NPY_HEADER_SIZE = 10_000  # bytes; numpy has the same limit
MAX_PICKLE_SIZE = 2**16  # bytes of each pickle in a .pt file; one tensor takes about 200
MAX_DESCRIPTION_SIZE = 2**24  # bytes of a file that describes the data, such as a data set card
MAX_LITDATA_INDEX_SIZE = 2**28  # bytes; about two million chunks

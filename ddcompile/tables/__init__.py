"""Tables of data, from memory, files or a cluster, turned into arrays of state positions.

dataset                            a source, with what its owner says about it
blocks, parquet, workbook, arff    a source as blocks of raw columns; `reading` picks among them
text, dialect, header, rows        the same for CSV and its kin: the separator, the names, and which rows are cases
schema, cells                      what a column's name means, and what a cell's value means
layout, ambiguities                each column's use, and the tables that are probably not meant as they read
distinct, measurements, encoding   a block as `evidence_states`, with axes (column, row), and as `values`
grouping, partitions               equal rows counted, here or on Dask's workers
keys, long                         a long table's case and step, and its rows put in that order
survey, columns, binning           the variables of a table that has no model yet
writing                            results as CSV or Parquet
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ddcompile.model.cases import Cases
from ddcompile.model.network import Network
from ddcompile.model.unrolling import flattened

if TYPE_CHECKING:
    from ddcompile.tables.layout import Counts


def read_cases(table: object, network: Network, counts: Counts = None, spread: bool = False) -> Cases:
    """Any table with equal rows grouped. `counts` names a column of how many cases each row stands for.

    A Dask frame is read by Dask's workers, and so is a Parquet path that is `spread`. `Cases` stay as they are.
    For an open loop the table is long, and is always read here.
    """
    if isinstance(table, Cases):
        return table
    from ddcompile.tables import grouping, partitions, reading

    if network.loop is not None:
        from ddcompile.tables import long

        blocks = reading.read_blocks(table, flattened(network), long=True)
        return long.read_long(blocks, network, (), counts)[1]
    if spread or partitions.is_frame(table):
        return partitions.gather_cases(partitions.partition_cases(table, network, counts))
    return grouping.group(reading.read_blocks(table, network), network, counts)[0]

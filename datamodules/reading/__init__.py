"""From a file or a frame to typed columns: numbers, dates and categories.

``files`` picks one of the readers in ``formats``, which gives column names and a stream of Arrow chunks. In a text
file or a sheet, ``header`` finds where the table starts and ``totals`` finds the rows that only add up others.
``column_types`` then decides from a sample what each column holds and how it is spelled, and ``parsing`` reads its
cells accordingly.

Most decisions are votes among a column's cells, by regular expressions that Arrow runs on the whole column. Where
the cells could mean two things, the file is refused with the option that settles it, since a wrong guess is silent.
"""

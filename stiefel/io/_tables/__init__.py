"""All the guessing about text tables.

`rows` finds the delimiter, `outline` the header and index, and `cells` the decimal mark. `grid`
parses the whole table with them, and `columns` picks the numbers that the user wants.
"""

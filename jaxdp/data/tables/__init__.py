"""Tables: from a file of cells to rows of numbers, by rules that read no statistic of the rows."""

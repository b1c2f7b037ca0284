"""The one reader of delimited text, for data tables and for logs."""

"""The output files of an evaluation: CSV tables, HTML pages and figures."""

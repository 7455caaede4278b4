"""Tables of cases from files: CSV, Netica case files, Excel workbooks and Parquet."""

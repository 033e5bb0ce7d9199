"""Tables as spreadsheets export them: CSV and Excel files that list images, or that hold features themselves."""

"""Results put into words, tables and self-contained HTML pages."""

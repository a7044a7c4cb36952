"""Each op's entry points: its tables, its C functions and header, and its Python face."""

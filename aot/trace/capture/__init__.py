"""What Python code sees of a trace: the calls that are caught above the dispatcher."""

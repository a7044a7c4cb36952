"""`aot tune`: times candidate schedules on a GPU, and keeps the winners in a file."""

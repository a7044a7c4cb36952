"""What an author may call from `aot`, as it runs in eager PyTorch. A trace intercepts it."""

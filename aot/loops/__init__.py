"""The loop IR: what every schedule lowers a kernel to, and every emitter prints."""

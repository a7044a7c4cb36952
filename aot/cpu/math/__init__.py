"""Math functions and narrow floats, expanded into what vector units have."""

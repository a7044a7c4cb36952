"""What the C++ and Triton emitters share."""

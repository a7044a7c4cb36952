"""From generated C++ to the finished package folder."""

"""The schedules of matrix products, convolutions and attention."""

"""The schedules of kernels other than products, and the choice among them."""

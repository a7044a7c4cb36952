"""What both back ends know of products: which sums they are, their sides, and their chains."""

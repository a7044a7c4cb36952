"""Rules for ops that compute each element on its own."""

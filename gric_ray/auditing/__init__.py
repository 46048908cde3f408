"""What is wrong in a collection of which nothing is trusted. Arrays only."""
